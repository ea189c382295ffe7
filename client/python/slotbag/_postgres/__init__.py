"""What the adapters for psycopg_pool, SQLAlchemy and Django share. It imports no driver."""
