#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "os/service.h"
#include "shm/postbox.h"

namespace myext::shm {

// Keeps sends and recvs moving, and ends those that never can. Thread-safe.
//
// A thread that waits for a message does the work itself. A helper thread takes over within a millisecond
// when nobody waits, so a blocking send or recv pays for no wake-up and an asynchronous one still completes.
class Mailbox {
 public:
  explicit Mailbox(Health& health) : health_(health), postbox_(health) {}
  ~Mailbox() { close(); }
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  Postbox& postbox() { return postbox_; }
  void set_owner(std::weak_ptr<void> owner) { owner_ = std::move(owner); }
  void connect(FarMail* far_mail);

  void post(const MessagePtr& message);
  // Returns when the message has ended, well or badly. Throws only what `check_interrupt` throws.
  void wait(const Message& message, const Patience& patience);
  // Returns whether anything happened.
  bool advance();

  // Changes whenever a message has moved.
  uint64_t progress() const { return progress_; }
  bool idle() const { return postbox_.idle() && ending_ == 0 && waiters_ == 0; }
  // Ends the recvs that no send has matched.
  void cancel_receives(const Failure& reason);
  void close();

 private:
  void serve();
  void wake_helper();
  void inspect();
  void inspect(const Message& message);
  void check_patience(const Message& message);

  Health& health_;
  Postbox postbox_;
  FarMail* far_mail_ = nullptr;
  std::weak_ptr<void> owner_;
  std::atomic<uint64_t> progress_{0};
  std::atomic<int> waiters_{0};
  std::atomic<int> ending_{0};
  std::atomic<Clock::time_point> inspected_{};

  std::mutex mutex_;
  std::condition_variable wake_;
  bool parked_ = false;
  uint64_t posts_ = 0;
  std::atomic<bool> closing_{false};
  os::Service helper_;
};

}  // namespace myext::shm
