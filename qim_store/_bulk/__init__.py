"""What the tools that go through a whole store share: the audit, migration, export and import."""
