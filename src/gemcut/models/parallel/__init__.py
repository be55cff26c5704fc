"""A model on more than one device.

placement.py `device_map`: which device holds each layer
ranks.py     `tp_plan`: the process group, and what ranks send each other
sharding.py  which part of each layer a rank holds
experts.py   the same for stacked experts
"""
