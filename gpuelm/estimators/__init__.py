"""The scikit-learn classes. Import them from ``gpuelm``."""
