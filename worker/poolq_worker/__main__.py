"""`python -m poolq_worker`: the process behind `poolq worker` and `poolq.local()`."""

if __name__ == "__main__":
    import sys

    from poolq_worker.celery_app.startup import main

    sys.exit(main())
