"""An opened ONNX model. Its flat view folds constants, so this lies above the runtimes."""
