"""Measurements behind `apportion bench`."""
