"""The TensorFlow front end: functions, Keras models and SavedModels, through StableHLO."""
