import socket


def host_number():
    return int(socket.gethostbyname(socket.gethostname()).split(".")[-1])
