// Preloaded into a process, this refuses every connection, datagram and name lookup that is not
// for 127.0.0.1 or ::1, before the C library sees it. It writes each to $NETWORK_GUARD_LOG.
// Unlike a Python audit hook, it also covers Ray's C++.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static int refuses(const char* call, const char* host) {
  static const char* const local[] = {"127.0.0.1", "::1",     "::ffff:127.0.0.1",
                                      "localhost", "0.0.0.0", "::"};
  if (!host) return 0;
  for (size_t i = 0; i < sizeof local / sizeof *local; i++)
    if (!strcmp(host, local[i])) return 0;
  int log = open(getenv("NETWORK_GUARD_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
  dprintf(log, "%s %s %s\n", program_invocation_short_name, call, host);
  close(log);
  errno = ENETUNREACH;
  return 1;
}

static int refuses_bytes(const char* call, int family, const void* address) {
  char host[INET6_ADDRSTRLEN];
  return refuses(call, inet_ntop(family, address, host, sizeof host));
}

static int refuses_address(const char* call, const struct sockaddr* to) {
  if (to && to->sa_family == AF_INET)
    return refuses_bytes(call, AF_INET, &((const struct sockaddr_in*)to)->sin_addr);
  if (to && to->sa_family == AF_INET6)
    return refuses_bytes(call, AF_INET6, &((const struct sockaddr_in6*)to)->sin6_addr);
  return 0;
}

int connect(int socket, __CONST_SOCKADDR_ARG to, socklen_t size) {
  return refuses_address("connect", to.__sockaddr__) ? -1 : REAL(connect)(socket, to, size);
}

ssize_t sendto(int socket, const void* data, size_t length, int flags, __CONST_SOCKADDR_ARG to,
               socklen_t size) {
  if (refuses_address("send", to.__sockaddr__)) return -1;
  return REAL(sendto)(socket, data, length, flags, to, size);
}

ssize_t sendmsg(int socket, const struct msghdr* message, int flags) {
  return refuses_address("send", message->msg_name) ? -1 : REAL(sendmsg)(socket, message, flags);
}

int getaddrinfo(const char* host, const char* service, const struct addrinfo* hints,
                struct addrinfo** found) {
  return refuses("lookup", host) ? EAI_NONAME : REAL(getaddrinfo)(host, service, hints, found);
}

int getnameinfo(const struct sockaddr* address, socklen_t size, char* host, socklen_t host_size,
                char* service, socklen_t service_size, int flags) {
  if (!(flags & NI_NUMERICHOST) && refuses_address("lookup", address)) return EAI_NONAME;
  return REAL(getnameinfo)(address, size, host, host_size, service, service_size, flags);
}

static int not_found(struct hostent** found, int* error) {
  *found = NULL;
  *error = HOST_NOT_FOUND;
  return 0;
}

int gethostbyname_r(const char* host, struct hostent* entry, char* buffer, size_t size,
                    struct hostent** found, int* error) {
  if (refuses("lookup", host)) return not_found(found, error);
  return REAL(gethostbyname_r)(host, entry, buffer, size, found, error);
}

int gethostbyaddr_r(const void* address, socklen_t length, int family, struct hostent* entry,
                    char* buffer, size_t size, struct hostent** found, int* error) {
  if (refuses_bytes("lookup", family, address)) return not_found(found, error);
  return REAL(gethostbyaddr_r)(address, length, family, entry, buffer, size, found, error);
}
