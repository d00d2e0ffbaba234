#include "os/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace myext::os {
namespace {

[[noreturn]] void close_and_throw(int descriptor, const char* what, int error = errno) {
  if (descriptor >= 0) close(descriptor);
  throw std::system_error(error, std::generic_category(), what);
}

struct flock rank_lock(int local_rank, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = local_rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

int Segment::create_file(size_t bytes, Bytes start) {
  const int descriptor = memfd_create("myext", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (descriptor < 0 || fchmod(descriptor, S_IRUSR | S_IWUSR) != 0 ||
      pwrite(descriptor, start.data(), start.size(), 0) < 0 ||
      ftruncate(descriptor, static_cast<off_t>(bytes)) != 0 ||
      fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    close_and_throw(descriptor, "cannot create shared memory");
  }
  return descriptor;
}

Segment::Segment(int descriptor, size_t bytes) : descriptor_(descriptor), bytes_(bytes) {
  struct stat facts{};
  if (fstat(descriptor, &facts) != 0) close_and_throw(descriptor, "cannot inspect shared memory");
  if (static_cast<size_t>(facts.st_size) != bytes) {
    close_and_throw(descriptor, "shared memory has the wrong size", EINVAL);
  }
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) close_and_throw(descriptor, "cannot map shared memory");
  madvise(address, bytes, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(address);
}

Segment::~Segment() {
  munmap(data_, bytes_);
  close(descriptor_);
}

void Segment::lock(int local_rank) const {
  struct flock lock = rank_lock(local_rank, F_WRLCK);
  if (fcntl(descriptor_, F_SETLK, &lock) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot lock shared memory");
  }
}

void Segment::unlock(int local_rank) const {
  struct flock lock = rank_lock(local_rank, F_UNLCK);
  fcntl(descriptor_, F_SETLK, &lock);
}

bool Segment::is_locked(int local_rank) const {
  // Unlike F_GETLK, this query also sees the locks of this process, so threads can stand in for ranks.
  struct flock lock = rank_lock(local_rank, F_WRLCK);
  return fcntl(descriptor_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace myext::os
