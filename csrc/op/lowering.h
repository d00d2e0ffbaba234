#pragma once

#include "common/topology.h"
#include "op/op.h"

namespace myext {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;

// Builds the Op for one c10d call, and raises ValueError for any argument that is wrong on its own.
// Each method that takes tensors adds a part.
class Lowering {
 public:
  Lowering(const Topology& topology, Kind kind);

  // These come before the tensors. A timeout of zero or less stands for the group's.
  void set_waiting(bool blocking, Duration timeout);
  void set_reduction(ReduceKind reduce, double factor = 1);
  void set_device_factor(at::Tensor factor) { op_.factor = std::move(factor); }
  void set_root(int64_t root, const char* role = "root");

  // c10d passes a list where it means one.
  template <class T>
  const T& only(const std::vector<T>& list) const {
    if (list.size() != 1) reject(c10::str("expected one tensor per process, got a list of ", list.size()));
    return list.front();
  }
  void require_pairs(size_t outputs, size_t inputs) const;

  Lowering& in_place(const at::Tensor& tensor);  // all_reduce, reduce and broadcast.
  Lowering& sparse(const at::Tensor& tensor);
  Lowering& message(const at::Tensor& tensor, std::optional<int64_t> peer, int tag);
  // The first of each pair takes a tensor per rank, and the second one tensor for all.
  Lowering& gather(const TensorLists& outputs, const at::Tensor& input);
  Lowering& gather(const at::Tensor& output, const at::Tensor& input);
  Lowering& scatter(const at::Tensor& output, const TensorLists& inputs);
  Lowering& scatter(const at::Tensor& output, const at::Tensor& input);
  Lowering& all_to_all(const Tensors& outputs, const Tensors& inputs);
  Lowering& all_to_all(const at::Tensor& output, const at::Tensor& input, c10::IntArrayRef output_splits,
                       c10::IntArrayRef input_splits);

  void monitored() { op_.signature.monitored = 1; }

  Op&& finish();

  [[noreturn]] void reject(const std::string& reason) const;

 private:
  bool has_list() const;
  Side listed(const Tensors& tensors, const char* role) const;
  Side listed_at_root(const TensorLists& lists, const at::Tensor& own, const char* role) const;
  Side stacked(const at::Tensor& tensor, const at::Tensor& piece, const char* role) const;
  Side split(const at::Tensor& tensor, c10::IntArrayRef splits, const char* role) const;
  Lowering& add(Part&& part);
  void check_tensor(const at::Tensor& tensor, const at::Tensor& first, bool written) const;
  void sign(const Part& part);

  const Topology& topology_;
  Op op_;
};

// While set, this thread's calls are marked as made inside torch.jit.trace.
extern thread_local bool inside_trace;

}  // namespace myext
