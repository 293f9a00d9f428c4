"""Terminal output of `kvferry chat` and `kvferry receipts`."""
