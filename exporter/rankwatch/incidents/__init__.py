"""Reading saved incidents: their list, their reports, and the routes that serve both.

An incident may have been written by any release, and in a shared directory by any user.
"""
