"""The Crafter experiment."""
