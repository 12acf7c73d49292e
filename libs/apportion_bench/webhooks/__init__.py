"""`apportion bench webhooks`: `delivery.py` measures, against the server in `receiver.py`."""
