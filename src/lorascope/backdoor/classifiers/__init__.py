"""Planting, scanning and cleaning for image and text classifiers, whose payload is a label."""
