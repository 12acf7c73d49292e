"""placement: proposes where waiting jobs run."""
