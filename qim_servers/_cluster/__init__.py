"""How the stack's processes find each other, and what passes between them."""
