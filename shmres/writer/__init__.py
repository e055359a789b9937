"""Saves on their way from a trainer's memory to a folder. Nothing here knows torch.

trainer: keeper --copy--> slots --> writer: process --> archive --> folder
"""
