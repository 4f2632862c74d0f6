"""The public calls, by subject. Each checks its arguments, then hands the work over."""
