#pragma once

#include <array>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <string>

// The part of UCX's binary interface that we use. It is stable within UCX 1, so one build of ours serves
// whichever library is found at run time, and needs no headers. A struct begins with a mask of its valid
// fields, so those after the last one that we set can be left out. tests/hosts/ucx_abi.cpp compares all this
// with UCX's own headers.
namespace myext::ucx {

inline constexpr unsigned kOldestMinorVersion = 13;

struct Config;
struct Context;
struct WorkerHandle;
struct Endpoint;

enum class Status : int8_t {
  kOk = 0,
  kInProgress = 1,
  kMessageTruncated = -9,
  kBusy = -15,
  kCanceled = -16,
  kLast = -100,
};

// A call that starts an operation returns null if that is complete, an error cast to a pointer, or a request.
inline Status status_of(const void* result) {
  const auto value = reinterpret_cast<intptr_t>(result);
  const bool is_request = value > 0 || value < static_cast<intptr_t>(Status::kLast);
  return is_request ? Status::kInProgress : static_cast<Status>(value);
}

struct ContextParams {
  static constexpr uint64_t kTag = 1 << 0, kWakeUp = 1 << 4, kActiveMessages = 1 << 6;

  uint64_t field_mask = 1 << 0;
  uint64_t features = kTag | kWakeUp | kActiveMessages;
};

struct WorkerParams {
  static constexpr int kSerialized = 1;

  uint64_t field_mask = 1 << 0;
  int thread_mode = kSerialized;
};

struct EndpointParams {
  static constexpr int kReportLostPeer = 1;

  uint64_t field_mask = 0b111;
  const void* address = nullptr;
  int error_mode = kReportLostPeer;
  void (*on_error)(void* argument, Endpoint*, Status) = nullptr;
  void* argument = nullptr;
};

struct MessageHandler {
  static constexpr uint32_t kWholeMessage = 1 << 0;

  uint64_t field_mask = 0b1111;
  unsigned id = 0;
  uint32_t flags = kWholeMessage;
  Status (*callback)(void* argument, const void* header, size_t header_length, void* data, size_t length,
                     const void* params) = nullptr;
  void* argument = nullptr;
};

struct RequestParams {
  static constexpr uint32_t kCallback = 1 << 1, kUserData = 1 << 2, kFlags = 1 << 4, kMemoryType = 1 << 6;
  static constexpr uint32_t kSendEagerly = 1 << 1;
  static constexpr uint32_t kCloseByForce = 1 << 0;
  static constexpr int kHostMemory = 0;

  uint32_t field_mask = kMemoryType;
  uint32_t flags = 0;
  void* request = nullptr;
  union {
    void (*sent)(void* request, Status, void* user_data);
    void (*received)(void* request, Status, const void* info, void* user_data);
  } callback{};
  uint64_t datatype = 0;
  void* user_data = nullptr;
  void* reply_buffer = nullptr;
  int memory_type = kHostMemory;
};

enum class LogLevel : int { kFatal, kError, kWarning };  // NOLINT(performance-enum-size)
enum class LogVerdict : int { kStop, kContinue };        // NOLINT(performance-enum-size)
using LogHandler = LogVerdict (*)(const char* file, unsigned line, const char* function, LogLevel,
                                  const void* component, const char* format, va_list);

struct Api {
  // Of the process's one UCX, which `library` names the first time. Throws if it cannot serve.
  static const Api& load(const std::string& library);

  void (*ucp_get_version)(unsigned* major, unsigned* minor, unsigned* release);
  const char* (*ucs_status_string)(Status);
  void (*ucs_log_push_handler)(LogHandler);

  Status (*ucp_config_read)(const char* prefix, const char* file, Config**);
  Status (*ucp_config_modify)(Config*, const char* name, const char* value);
  void (*ucp_config_release)(Config*);
  Status (*ucp_init_version)(unsigned major, unsigned minor, const ContextParams*, const Config*, Context**);
  void (*ucp_context_print_info)(Context*, FILE*);
  void (*ucp_cleanup)(Context*);

  Status (*ucp_worker_create)(Context*, const WorkerParams*, WorkerHandle**);
  Status (*ucp_worker_get_address)(WorkerHandle*, void** address, size_t* length);
  void (*ucp_worker_release_address)(WorkerHandle*, void* address);
  Status (*ucp_worker_set_am_recv_handler)(WorkerHandle*, const MessageHandler*);
  Status (*ucp_worker_get_efd)(WorkerHandle*, int* descriptor);
  Status (*ucp_worker_arm)(WorkerHandle*);
  unsigned (*ucp_worker_progress)(WorkerHandle*);
  void (*ucp_worker_destroy)(WorkerHandle*);

  Status (*ucp_ep_create)(WorkerHandle*, const EndpointParams*, Endpoint**);
  void* (*ucp_ep_flush_nbx)(Endpoint*, const RequestParams*);
  void* (*ucp_ep_close_nbx)(Endpoint*, const RequestParams*);

  void* (*ucp_tag_send_nbx)(Endpoint*, const void* data, size_t length, uint64_t tag, const RequestParams*);
  decltype(ucp_tag_send_nbx) ucp_tag_send_sync_nbx;
  void* (*ucp_tag_recv_nbx)(WorkerHandle*, void* data, size_t length, uint64_t tag, uint64_t tag_mask,
                            const RequestParams*);
  void* (*ucp_am_send_nbx)(Endpoint*, unsigned id, const void* header, size_t header_length, const void* data,
                           size_t length, const RequestParams*);
  void (*ucp_request_cancel)(WorkerHandle*, void* request);
  void (*ucp_request_free)(void* request);
};

// While one lives, UCX's errors and warnings on this thread are kept instead of printed: they are the details
// of an error of ours, or noise about a peer that has gone. With UCX_LOG_LEVEL set they are printed as well.
class LogCapture {
 public:
  LogCapture();
  ~LogCapture();
  LogCapture(const LogCapture&) = delete;
  LogCapture& operator=(const LogCapture&) = delete;

  // The status in words, and what UCX has logged.
  std::string explain(const Api& api, Status status) const;
  static LogVerdict take(const char* file, unsigned line, const char* function, LogLevel level,
                         const void* component, const char* format, va_list arguments);

 private:
  LogCapture* const outer_;
  std::string text_;
};

}  // namespace myext::ucx
