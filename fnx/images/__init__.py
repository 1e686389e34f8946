"""From pictures to pixels for the vision tower, and their places in a prompt."""
