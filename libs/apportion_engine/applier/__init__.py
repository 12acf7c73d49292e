"""applier"""
