"""The MMHal-Bench experiment."""
