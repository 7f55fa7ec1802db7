"""Where a hang becomes a page.

``verdict_loop`` diagnoses the job, ``policy`` decides whether that is worth acting on,
``page_policy`` picks the alerts, and ``pages`` opens and closes the page that holds them.
"""
