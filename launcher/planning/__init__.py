"""Budget, ledger, fit and the Plan: pure arithmetic."""
