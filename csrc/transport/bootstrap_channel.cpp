#include "transport/bootstrap_channel.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <cstring>

#include "op/lowering.h"

namespace myext {

std::vector<std::string> BootstrapChannel::all_to_all(const std::vector<std::string>& texts) {
  const Topology& topology = host_.topology();
  constexpr int64_t kMaxText = 4 * kKiB;
  const PlainTensorOps plain;
  const at::Tensor sent = at::zeros({topology.size(), kMaxText}, at::kByte);
  const at::Tensor received = at::empty_like(sent);
  for (int rank = 0; rank < topology.size(); ++rank) {
    const std::string& text = texts.at(rank);
    TORCH_CHECK(std::cmp_less(text.size(), kMaxText), "myext: a device description is too long");
    text.copy(static_cast<char*>(sent.data_ptr()) + rank * kMaxText, text.size());
  }
  Op op = Lowering(topology, Kind::kAllToAll).all_to_all(received, sent, {}, {}).finish();
  host_.run(op, policy_);
  std::vector<std::string> answers;
  for (int rank = 0; rank < topology.size(); ++rank) {
    const char* text = static_cast<const char*>(received.const_data_ptr()) + rank * kMaxText;
    answers.emplace_back(text, strnlen(text, kMaxText));
  }
  return answers;
}

}  // namespace myext
