"""Usage records (receipts), the audit log (ledger) and cost reports (joins)."""
