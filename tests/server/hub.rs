//! Downloads from a Hub that fails, stalls or changes.
