"""The run folder and its commits. It knows neither TensorFlow nor Beam."""
