"""What the two GPU backends share: precision, the choice between them, and the first-use check."""
