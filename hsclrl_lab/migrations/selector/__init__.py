"""The MMHal answerer of formats 4 to 6: a small network selects from a frozen model's sentences."""
