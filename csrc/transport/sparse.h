#pragma once

#include "transport/host_transport.h"

namespace myext {

// Every rank gathers all entries in rank order and adds up those with equal indices. For a tensor on any
// device.
void sparse_all_reduce(HostTransport& host, const Op& op, const WaitPolicy& policy);

}  // namespace myext
