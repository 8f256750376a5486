"""What the driver and its ranks both know. Neither side imports the other, so all that they share is here.

messages.py    the requests of each job, their replies, and what else a rank may say
channel.py     how a message travels over a socket
heartbeat.py   how often a busy rank gives a sign of life, and how often the driver looks for one
settings.py    the calculator's arguments, checked
"""
