#include "os/sockets.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <memory>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

namespace myext::os {
namespace {

// Both are empty unless it is an IP address.
std::pair<std::string, std::string> host_and_port(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
    getnameinfo(address, sizeof(sockaddr_in6), host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
  }
  const std::string_view scoped =
      host.data();  // An IPv6 address may end with "%eth0", which differs by host.
  return {std::string(scoped.substr(0, scoped.find('%'))), port.data()};
}

// `get_name` is getsockname or getpeername.
std::string address_of(int descriptor, decltype(getsockname)* get_name) {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  get_name(descriptor, address, &length);
  const auto [host, port] = host_and_port(address);
  return host.empty() ? "" : host + ":" + port;
}

std::vector<int> open_descriptors(std::error_code& error) {
  std::vector<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    descriptors.push_back(std::stoi(entry.path().filename()));
  }
  return descriptors;
}

struct ForkGuards {
  std::mutex mutex;
  std::set<const ClosedOnFork*> all;
};

// Never destroyed, since groups may outlive statics.
ForkGuards& fork_guards() {
  static auto* const instance = new ForkGuards;
  return *instance;
}

}  // namespace

SocketAddresses listening_addresses() {
  SocketAddresses addresses;
  std::error_code error;
  for (int descriptor : open_descriptors(error)) {
    int listening = 0;
    socklen_t length = sizeof(listening);
    getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listening, &length);
    if (listening != 0) addresses.insert(address_of(descriptor, getsockname));
  }
  if (error) throw std::system_error(error, "cannot list this process's sockets");
  addresses.erase("");
  return addresses;
}

std::string interface_of_host_name() {
  std::array<char, NI_MAXHOST> name{};
  gethostname(name.data(), name.size() - 1);
  addrinfo* addresses = nullptr;
  if (getaddrinfo(name.data(), nullptr, nullptr, &addresses) != 0) return "lo";
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> addresses_owner(addresses, freeaddrinfo);
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) throw std::system_error(errno, std::generic_category(), "getifaddrs");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> interfaces_owner(interfaces, freeifaddrs);
  for (const addrinfo* address = addresses; address != nullptr; address = address->ai_next) {
    const std::string host = host_and_port(address->ai_addr).first;
    for (const ifaddrs* interface = interfaces; interface != nullptr; interface = interface->ifa_next) {
      if (host_and_port(interface->ifa_addr).first == host) return interface->ifa_name;
    }
  }
  return "lo";
}

ClosedOnFork::ClosedOnFork(SocketAddresses addresses) : addresses_(std::move(addresses)) {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { fork_guards().mutex.lock(); }, [] { fork_guards().mutex.unlock(); }, close_all);
  const std::scoped_lock lock(fork_guards().mutex);
  fork_guards().all.insert(this);
}

ClosedOnFork::~ClosedOnFork() {
  const std::scoped_lock lock(fork_guards().mutex);
  fork_guards().all.erase(this);
}

// The descriptors' numbers stay taken, since their owners may still close them.
void ClosedOnFork::close_all() {
  const std::scoped_lock lock(std::adopt_lock, fork_guards().mutex);
  const std::set<const ClosedOnFork*> guards = std::exchange(fork_guards().all, {});
  if (guards.empty()) return;
  const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
  std::error_code ignored;
  for (int descriptor : open_descriptors(ignored)) {
    for (const std::string& end :
         {address_of(descriptor, getsockname), address_of(descriptor, getpeername)}) {
      for (const ClosedOnFork* guard : guards) {
        if (guard->addresses_.contains(end)) dup3(nothing, descriptor, O_CLOEXEC);
      }
    }
  }
  close(nothing);
}

}  // namespace myext::os
