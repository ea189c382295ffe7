"""A Django database backend for PostgreSQL, whose connections the processes of a host share.

    DATABASES = {"default": {"ENGINE": "slotbag.django", "OPTIONS": {"pool": {"max_size": 4}}, ...}}
"""
