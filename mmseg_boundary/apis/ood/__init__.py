"""`calibrate` and `test-ood`: out-of-distribution (OOD) detection with any checkpoint."""
