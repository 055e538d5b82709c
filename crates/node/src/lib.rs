//! The cycle that keeps a live node true to its ledger.
