"""What the two GPU backends share: precision, hardware queries and the first-use check."""
