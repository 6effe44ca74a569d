"""Parameters, results and the verbs, written once for all engines."""
