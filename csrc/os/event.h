#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "common/clock.h"

namespace myext::os {

// Wakes one thread that also waits for a descriptor. A signal that comes early is kept.
class Event {
 public:
  Event() {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  ~Event() { close(descriptor_); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void signal() const { eventfd_write(descriptor_, 1); }

  // Returns on a signal, when `other` is readable (-1 for none), or after `limit`.
  void wait(int other, Duration limit) const {
    std::array<pollfd, 2> sources{{{descriptor_, POLLIN, 0}, {other, POLLIN, 0}}};
    poll(sources.data(), sources.size(), static_cast<int>(limit.count()));
    eventfd_t count = 0;
    if (sources[0].revents != 0) eventfd_read(descriptor_, &count);
  }

 private:
  const int descriptor_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
};

}  // namespace myext::os
