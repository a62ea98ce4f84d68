"""Everything that knows of Celery: the app, its one task, and the parent process."""
