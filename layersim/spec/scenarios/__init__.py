"""The files that describe many steps: a sweep's scenario, and the calibration grid."""
