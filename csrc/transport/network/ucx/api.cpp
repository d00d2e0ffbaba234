#include "transport/network/ucx/api.h"

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>
#include <utility>

namespace myext::ucx {
namespace {

thread_local LogCapture* innermost_capture = nullptr;

template <class Function>
void resolve(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) throw std::runtime_error(std::string("this UCX has no ") + name);
}

Api open_library(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());  // NOLINT(concurrency-mt-unsafe)
  Api api{};
#define MYEXT_RESOLVE(name) resolve(library, #name, api.name)
  MYEXT_RESOLVE(ucp_get_version);
  MYEXT_RESOLVE(ucs_status_string);
  MYEXT_RESOLVE(ucs_log_push_handler);
  MYEXT_RESOLVE(ucp_config_read);
  MYEXT_RESOLVE(ucp_config_modify);
  MYEXT_RESOLVE(ucp_config_release);
  MYEXT_RESOLVE(ucp_init_version);
  MYEXT_RESOLVE(ucp_context_print_info);
  MYEXT_RESOLVE(ucp_cleanup);
  MYEXT_RESOLVE(ucp_worker_create);
  MYEXT_RESOLVE(ucp_worker_get_address);
  MYEXT_RESOLVE(ucp_worker_release_address);
  MYEXT_RESOLVE(ucp_worker_set_am_recv_handler);
  MYEXT_RESOLVE(ucp_worker_get_efd);
  MYEXT_RESOLVE(ucp_worker_arm);
  MYEXT_RESOLVE(ucp_worker_progress);
  MYEXT_RESOLVE(ucp_worker_destroy);
  MYEXT_RESOLVE(ucp_ep_create);
  MYEXT_RESOLVE(ucp_ep_flush_nbx);
  MYEXT_RESOLVE(ucp_ep_close_nbx);
  MYEXT_RESOLVE(ucp_tag_send_nbx);
  MYEXT_RESOLVE(ucp_tag_send_sync_nbx);
  MYEXT_RESOLVE(ucp_tag_recv_nbx);
  MYEXT_RESOLVE(ucp_am_send_nbx);
  MYEXT_RESOLVE(ucp_request_cancel);
  MYEXT_RESOLVE(ucp_request_free);
#undef MYEXT_RESOLVE
  api.ucs_log_push_handler(LogCapture::take);
  return api;
}

}  // namespace

const Api& Api::load(const std::string& library) {
  static const Api api = open_library(library);
  return api;
}

LogCapture::LogCapture() : outer_(std::exchange(innermost_capture, this)) {}
LogCapture::~LogCapture() { innermost_capture = outer_; }

std::string LogCapture::explain(const Api& api, Status status) const {
  return api.ucs_status_string(status) + text_;
}

LogVerdict LogCapture::take(const char* /*file*/, unsigned /*line*/, const char* /*function*/, LogLevel level,
                            const void* /*component*/, const char* format, va_list arguments) {
  constexpr size_t kLongestText = 1024;
  if (innermost_capture == nullptr || (level != LogLevel::kError && level != LogLevel::kWarning)) {
    return LogVerdict::kContinue;
  }
  std::array<char, kLongestText> line{};
  std::vsnprintf(line.data(), line.size(), format, arguments);
  if (std::string& text = innermost_capture->text_; text.size() < kLongestText) {
    text.append("; ").append(line.data());
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  return std::getenv("UCX_LOG_LEVEL") != nullptr ? LogVerdict::kContinue : LogVerdict::kStop;
}

}  // namespace myext::ucx
