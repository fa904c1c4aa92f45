"""The run folder and its commits. It uses neither TensorFlow nor Beam."""
