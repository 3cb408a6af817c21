"""What both scripts share: settings, command line, run directory, checkpoints and plots."""
