"""The probe must leave the script's own files and sockets as they are."""

import gc
import os
import socket

import pytest

from rankwatch.probe.descriptors import Descriptor, find_listener


def test_a_search_for_torchs_socket_neither_closes_the_scripts_nor_makes_them_nonblocking():
    near, far = socket.socketpair()
    with near, far:
        assert find_listener("/no/such.sock") is None
        gc.collect()
        assert os.get_blocking(near.fileno())
        near.sendall(b"still open")
        assert far.recv(100) == b"still open"


def test_nothing_is_sent_to_a_socket_that_has_taken_our_number():
    ours, agent = socket.socketpair()
    theirs, peer = socket.socketpair()
    with ours, agent, theirs, peer:
        descriptor = Descriptor(ours.fileno())
        descriptor.as_socket().send(b"first")
        os.dup2(theirs.fileno(), ours.fileno())
        with pytest.raises(OSError, match="the script closed a descriptor"):
            descriptor.as_socket().send(b"second")
        descriptor.close()
        del descriptor
        gc.collect()
        ours.sendall(b"the script's")
        assert (agent.recv(100), peer.recv(100)) == (b"first", b"the script's")
