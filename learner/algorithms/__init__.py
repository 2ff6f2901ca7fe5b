"""The learning algorithms, one to a file, and the parts that they share.

`base.py` defines the interface, and `losses.py` and `offline_losses.py` hold the losses and targets. An algorithm's
class wires networks, losses and optimisers together.
"""
