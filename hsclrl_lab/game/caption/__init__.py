"""The agent of --preset caption, which reads game state. The default run never imports it."""
