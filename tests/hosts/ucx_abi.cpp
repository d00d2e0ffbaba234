// Compiles only if our declarations agree with UCX's headers.

#include <ucp/api/ucp.h>

#include <cstddef>

#include "transport/network/ucx/api.h"

namespace myext::ucx {

#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours{}.ours) == sizeof(Theirs{}.theirs))
#define SAME_VALUE(ours, theirs) static_assert(static_cast<int64_t>(ours) == static_cast<int64_t>(theirs))

static_assert(sizeof(Status) == sizeof(ucs_status_t));
SAME_VALUE(Status::kOk, UCS_OK);
SAME_VALUE(Status::kInProgress, UCS_INPROGRESS);
SAME_VALUE(Status::kMessageTruncated, UCS_ERR_MESSAGE_TRUNCATED);
SAME_VALUE(Status::kBusy, UCS_ERR_BUSY);
SAME_VALUE(Status::kCanceled, UCS_ERR_CANCELED);
SAME_VALUE(Status::kLast, UCS_ERR_LAST);

static_assert(sizeof(LogLevel) == sizeof(ucs_log_level_t));
SAME_VALUE(LogLevel::kError, UCS_LOG_LEVEL_ERROR);
SAME_VALUE(LogLevel::kWarning, UCS_LOG_LEVEL_WARN);

SAME_VALUE(ContextParams{}.field_mask, UCP_PARAM_FIELD_FEATURES);
SAME_VALUE(ContextParams{}.features, UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP | UCP_FEATURE_AM);
SAME_FIELD(ContextParams, features, ucp_params_t, features);

SAME_VALUE(WorkerParams{}.field_mask, UCP_WORKER_PARAM_FIELD_THREAD_MODE);
SAME_VALUE(WorkerParams{}.thread_mode, UCS_THREAD_MODE_SERIALIZED);
SAME_FIELD(WorkerParams, thread_mode, ucp_worker_params_t, thread_mode);

SAME_VALUE(EndpointParams{}.field_mask, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER);
SAME_VALUE(EndpointParams{}.error_mode, UCP_ERR_HANDLING_MODE_PEER);
SAME_FIELD(EndpointParams, address, ucp_ep_params_t, address);
SAME_FIELD(EndpointParams, error_mode, ucp_ep_params_t, err_mode);
SAME_FIELD(EndpointParams, on_error, ucp_ep_params_t, err_handler.cb);
SAME_FIELD(EndpointParams, argument, ucp_ep_params_t, err_handler.arg);

SAME_VALUE(MessageHandler{}.field_mask, UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                            UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG);
SAME_VALUE(MessageHandler{}.flags, UCP_AM_FLAG_WHOLE_MSG);
SAME_FIELD(MessageHandler, id, ucp_am_handler_param_t, id);
SAME_FIELD(MessageHandler, flags, ucp_am_handler_param_t, flags);
SAME_FIELD(MessageHandler, callback, ucp_am_handler_param_t, cb);
SAME_FIELD(MessageHandler, argument, ucp_am_handler_param_t, arg);

SAME_VALUE(RequestParams::kCallback, UCP_OP_ATTR_FIELD_CALLBACK);
SAME_VALUE(RequestParams::kUserData, UCP_OP_ATTR_FIELD_USER_DATA);
SAME_VALUE(RequestParams::kFlags, UCP_OP_ATTR_FIELD_FLAGS);
SAME_VALUE(RequestParams::kMemoryType, UCP_OP_ATTR_FIELD_MEMORY_TYPE);
SAME_VALUE(RequestParams::kSendEagerly, UCP_AM_SEND_FLAG_EAGER);
SAME_VALUE(RequestParams::kCloseByForce, UCP_EP_CLOSE_FLAG_FORCE);
SAME_VALUE(RequestParams::kHostMemory, UCS_MEMORY_TYPE_HOST);
SAME_FIELD(RequestParams, field_mask, ucp_request_param_t, op_attr_mask);
SAME_FIELD(RequestParams, flags, ucp_request_param_t, flags);
SAME_FIELD(RequestParams, callback, ucp_request_param_t, cb);
SAME_FIELD(RequestParams, user_data, ucp_request_param_t, user_data);
SAME_FIELD(RequestParams, memory_type, ucp_request_param_t, memory_type);

}  // namespace myext::ucx
