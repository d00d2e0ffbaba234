#include "c10d/backend.h"

#include <ATen/DeviceAccelerator.h>

#include "c10d/interpreter.h"

namespace myext {
namespace {

c10::Device current_gpu() {
  const std::optional<c10::DeviceType> type = at::accelerator::getAccelerator();
  TORCH_CHECK(type, "myext: memory pools need a GPU");
  return {*type, at::accelerator::getDeviceIndex()};
}

}  // namespace

Backend::Backend(std::shared_ptr<Communicator> communicator,
                 c10::intrusive_ptr<c10d::Backend::Options> nccl_options)
    : c10d::Backend(communicator->topology().rank(), communicator->topology().size()),
      nccl_options_(std::move(nccl_options)),
      communicator_(std::move(communicator)) {}

Backend::~Backend() {
  if (process_.forked()) {
    // Its threads and its mapping are the parent's, so there is nothing here that could be cleaned up.
    [[maybe_unused]] const auto* const abandoned =
        new (std::nothrow) std::shared_ptr<Communicator>(std::move(communicator_));
    return;
  }
  try {
    Backend::shutdown();
  } catch (const std::exception& error) {
    TORCH_WARN("myext: could not shut a group down: ", error.what());
  }
}

std::shared_ptr<Communicator> Backend::communicator() const {
  refuse_if_forked(process_);
  Interpreter::instance->admit_caller();
  const std::scoped_lock lock(mutex_);
  if (communicator_) return communicator_;
  std::rethrow_exception(translated(std::make_exception_ptr(last_failure_.value_or(destroyed()))));
}

void Backend::set_reduction(Lowering& call, const c10d::ReduceOp& reduce_op) {
  // The same order as c10d's, after kNone.
  static_assert(static_cast<int>(ReduceKind::kAvg) == c10d::ReduceOp::AVG + 1 &&
                static_cast<int>(ReduceKind::kMax) == c10d::ReduceOp::MAX + 1 &&
                static_cast<int>(ReduceKind::kPremulSum) == c10d::ReduceOp::PREMUL_SUM + 1);
  if (reduce_op.op_ > c10d::ReduceOp::PREMUL_SUM) call.reject("unknown reduce op");
  const auto kind = static_cast<ReduceKind>(reduce_op.op_ + 1);
  if (kind != ReduceKind::kPremulSum) return call.set_reduction(kind);
  const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(reduce_op.supplement_.get());
  if (factor == nullptr) call.reject("PREMUL_SUM has no factor");
  const at::Tensor& tensor = factor->tensor_factor;
  if (!tensor.defined() || tensor.is_cpu()) {
    return call.set_reduction(kind, tensor.defined() ? tensor.item<double>() : factor->double_factor);
  }
  if (tensor.numel() != 1)
    call.reject(c10::str("the factor of PREMUL_SUM has ", tensor.numel(), " elements"));
  const PlainTensorOps plain;
  call.set_reduction(kind);
  call.set_device_factor(tensor.reshape({}).clone());  // As it is now, although the call may run later.
}

template <class Start>
c10::intrusive_ptr<Work> Backend::work_for(std::span<const Op> ops, const Start& start) {
  auto work = c10::make_intrusive<Work>(getRank(), ops, aliases_[ops.front().signature.on_gpu]);
  work->attach(translating_errors(start));
  return work;
}

// c10d allows a blocking call to return no Work, but programs written for gloo call its `wait`.
WorkPtr Backend::run_collective(Communicator& live, Op&& op) {
  ++calls_;
  const bool blocking = op.blocking;
  auto work = work_for({&op, 1}, [&] { return live.collective(std::move(op)); });
  if (blocking) return work;
  sweeper_.add(work);
  return joined(std::move(work));
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return run(Kind::kBroadcast, options, [&](Lowering& call) { call.in_place(call.only(tensors)); });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return run(Kind::kAllReduce, options, [&](Lowering& call) {
    const at::Tensor& tensor = call.only(tensors);
    tensor.is_sparse() ? call.sparse(tensor) : call.in_place(tensor);
  });
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  return run(Kind::kAllReduce, options, [&](Lowering& call) {
    for (const at::Tensor& tensor : tensors) call.in_place(tensor);
  });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return run(Kind::kReduce, options, [&](Lowering& call) { call.in_place(call.only(tensors)); });
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  return run(Kind::kAllGather, options, [&](Lowering& call) { call.gather(outputs, call.only(inputs)); });
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  return run(Kind::kAllGather, options, [&](Lowering& call) { call.gather(output, input); });
}

// outputs[rank][index] receives that rank's inputs[index].
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  return run(Kind::kAllGather, options, [&](Lowering& call) {
    for (const Tensors& of_rank : outputs) call.require_pairs(of_rank.size(), inputs.size());
    for (size_t index = 0; index < inputs.size(); ++index) {
      TensorLists column(1);
      for (const Tensors& of_rank : outputs) column.front().push_back(of_rank[index]);
      call.gather(column, inputs[index]);
    }
  });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  return run(Kind::kAllGather, options, [&](Lowering& call) {
    call.require_pairs(outputs.size(), inputs.size());
    for (size_t index = 0; index < inputs.size(); ++index) call.gather(outputs[index], inputs[index]);
  });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  return run(Kind::kGather, options, [&](Lowering& call) { call.gather(outputs, call.only(inputs)); });
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) {
  return run(Kind::kScatter, options, [&](Lowering& call) { call.scatter(call.only(outputs), inputs); });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  return run(Kind::kReduceScatter, options,
             [&](Lowering& call) { call.scatter(call.only(outputs), inputs); });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  return run(Kind::kReduceScatter, options, [&](Lowering& call) { call.scatter(output, input); });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  return run(Kind::kReduceScatter, options, [&](Lowering& call) {
    call.require_pairs(outputs.size(), inputs.size());
    for (size_t index = 0; index < inputs.size(); ++index) call.scatter(outputs[index], inputs[index]);
  });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                               std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& options) {
  return run(Kind::kAllToAll, options,
             [&](Lowering& call) { call.all_to_all(output, input, output_splits, input_splits); });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return run(Kind::kAllToAll, options, [&](Lowering& call) { call.all_to_all(outputs, inputs); });
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return run(Kind::kBarrier, options, [](Lowering&) {});
}

// Any barrier of ours names every rank that is missing.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  c10d::BarrierOptions blocking = options;
  blocking.asyncOp = false;
  if (options.timeout == Duration::zero()) blocking.timeout = 1ms;  // Here zero does not mean "the group's".
  run(Kind::kBarrier, blocking, [](Lowering& call) { call.monitored(); });
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  return run_message(Kind::kSend, tensors, destination, tag);
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  return run_message(Kind::kRecv, tensors, source, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return run_message(Kind::kRecv, tensors, std::nullopt, tag);
}

WorkPtr Backend::run_message(Kind kind, const Tensors& tensors, std::optional<int64_t> peer, int tag) {
  const std::shared_ptr<Communicator> live = communicator();
  Lowering call(live->topology(), kind);
  if (p2p::is_reserved(tag)) call.reject(c10::str("the tag must be above ", p2p::kDetourTag, ", got ", tag));
  Op op = call.message(call.only(tensors), peer, tag).finish();
  std::unique_lock lock(mutex_);
  const bool batched = batch_ && live->router().takes_batches();
  lock.unlock();
  const bool launched = translating_errors([&] { return live->launches_message(op, batched); });
  ++calls_;
  if (!launched) return joined(work_for({&op, 1}, [&] { return live->post_message(std::move(op)); }));
  if (!batched) return joined(work_for({&op, 1}, [&] { return live->launch_messages({&op, 1}, false); }));
  lock.lock();
  TORCH_CHECK(batch_, "myext: another thread has ended this batch");
  batch_->launched_messages.push_back(std::move(op));
  return nullptr;
}

WorkPtr Backend::joined(WorkPtr work) {
  const std::scoped_lock lock(mutex_);
  if (batch_) batch_->works.push_back(work);
  return work;
}

// Only NCCL needs to see a batch of messages at once. Elsewhere batch_isend_irecv gets a Work for each, as on
// gloo.
bool Backend::supportsCoalescing() const { return communicator()->router().takes_batches(); }

void Backend::startCoalescing() {
  std::optional<Batch> unfinished;  // torch does not end a block that an exception leaves.
  const std::scoped_lock lock(mutex_);
  unfinished = std::exchange(batch_, Batch{});
}

WorkPtr Backend::endCoalescing() {
  std::unique_lock lock(mutex_);
  std::optional<Batch> batch = std::exchange(batch_, std::nullopt);
  lock.unlock();
  TORCH_CHECK(batch, "myext: endCoalescing without startCoalescing");
  if (std::vector<Op>& ops = batch->launched_messages; !ops.empty()) {
    batch->works.push_back(work_for(ops, [&] { return communicator()->launch_messages(ops, true); }));
  }
  if (batch->works.size() == 1) return batch->works.front();
  return c10::make_intrusive<JointWork>(std::move(batch->works));
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  const std::shared_ptr<Communicator> live = communicator();
  std::vector<int> global_ranks;
  for (int rank : ranks) {
    TORCH_CHECK_VALUE(live->topology().contains(rank), "myext: split: rank ", rank, " is outside ",
                      live->topology().title());
    global_ranks.push_back(live->topology().global_ranks()[rank]);
  }
  const auto place = std::ranges::find(ranks, getRank());
  if (place == ranks.end()) return nullptr;
  // Options of our own kind are torch's copy of this group's.
  const bool inherits = dynamic_cast<const Options*>(options.get()) != nullptr;
  auto child =
      Interpreter::instance->create_group(store, options->group_name, static_cast<int>(place - ranks.begin()),
                                          global_ranks, options->timeout, inherits ? nccl_options_ : options);
  dynamic_cast<Backend&>(*child).set_aliases(aliases_);
  // torch connects other groups eagerly when a device is bound, but not these.
  if (live->router().gpu() != nullptr) child->eagerConnectSingleDevice(live->router().device());
  return child;
}

c10::intrusive_ptr<c10d::Backend> Backend::merge(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const c10::intrusive_ptr<c10d::Backend::Options>& options,
                                                 const int& rank, const int& size) {
  auto merged = Interpreter::instance->merge_groups(store, options->group_name, rank, size, options->timeout);
  dynamic_cast<Backend&>(*merged).set_aliases(aliases_);
  return merged;
}

c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                                  const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  return Interpreter::instance->shrink_group(membership_.token, excluded, flags, options);
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  translating_errors([&] { communicator()->connect_gpu(device); });
}

c10::intrusive_ptr<c10d::Backend> Backend::nccl() const {
  const std::shared_ptr<Communicator> live = communicator();
  const Transport* gpu = live->router().gpu();
  return gpu != nullptr ? gpu->nccl() : nullptr;
}

// Null is torch's usual allocator. NCCL's belongs to no communicator, so until there is one any will do.
std::shared_ptr<c10::Allocator> Backend::getMemAllocator() {
  const std::shared_ptr<Communicator> live = communicator();
  if (live->router().gpu() != nullptr) return nccl() ? nccl()->getMemAllocator() : nullptr;
  DeviceApi& api = live->router().device_api();
  const c10::Device device = current_gpu();
  if (!api.locate(device).has_nccl) return nullptr;
  const c10::intrusive_ptr<c10d::Backend> unconnected = api.create_nccl(device, {getRank()}, "allocator");
  unconnected->shutdown();
  return unconnected->getMemAllocator();
}

c10::intrusive_ptr<c10d::Backend> Backend::connected_nccl() {
  eagerConnectSingleDevice(current_gpu());
  return nccl();
}

bool Backend::supportsTensorAlloc(c10::DeviceIndex device) {
  return nccl() && nccl()->supportsTensorAlloc(device);
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  return nccl() ? nccl()->allocateTensor(size, options) : at::empty({size}, options);
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
  const std::shared_ptr<Communicator> live = communicator();
  auto options = c10::make_intrusive<Options>();
  options->timeout = live->timeout();
  options->group_name = getGroupUid();
  options->global_ranks_in_group.assign(live->topology().global_ranks().begin(),
                                        live->topology().global_ranks().end());
  return options;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  TORCH_CHECK_VALUE(timeout > Duration::zero(), "myext: the timeout must be positive, got ", timeout.count(),
                    " ms");
  communicator()->set_timeout(timeout);
}

c10d::ErrorType Backend::getError() {
  refuse_if_forked(process_);
  const std::scoped_lock lock(mutex_);
  if (communicator_ && communicator_->failure().happened()) last_failure_ = communicator_->failure().get();
  if (!last_failure_) return c10d::ErrorType::SUCCESS;
  if (last_failure_->cause() == Cause::kTimeout) return c10d::ErrorType::TIMEOUT;
  return last_failure_->cause() == Cause::kPeerGone ? c10d::ErrorType::REMOTE_ERROR
                                                    : c10d::ErrorType::COMM_ERROR;
}

std::shared_ptr<Communicator> Backend::release_communicator() {
  const std::scoped_lock lock(mutex_);
  if (communicator_ && communicator_->failure().happened()) last_failure_ = communicator_->failure().get();
  return std::exchange(communicator_, nullptr);
}

void Backend::abort() {
  if (process_.forked()) return;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Communicator> live = communicator_;
  lock.unlock();
  if (live) live->abort("called abort");
  shutdown();
}

void Backend::shutdown() {
  if (process_.forked()) return;
  Interpreter::instance->without_gil([this] {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Communicator> live = communicator_;
    lock.unlock();
    if (live) live->drain();  // Callbacks of pending work may still call collectives.
    if (const std::shared_ptr<Communicator> last = release_communicator()) last->close();
  });
}

}  // namespace myext
