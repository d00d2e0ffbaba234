#include "binding/backend.h"

#include <list>

#include "binding/interpreter.h"
#include "binding/python_side.h"

namespace myext {
namespace {

// The groups of this process that may still be open. Never destroyed, since backends may outlive statics.
struct Registry {
  struct Entry {
    os::ForkDetector process;
    std::weak_ptr<Group> group;
  };
  std::mutex mutex;
  std::list<Entry> entries;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

Backend::Backend(std::shared_ptr<Group> group)
    : c10d::Backend(group->roster().rank(), group->roster().size()), group_(std::move(group)) {
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().entries, [](const Registry::Entry& entry) { return entry.group.expired(); });
  registry().entries.push_back({{}, group_});
}

Backend::~Backend() {
  if (process_.forked()) {
    // Its threads and its mapping are the parent's, so there is nothing here that could be cleaned up.
    [[maybe_unused]] const auto* const abandoned =
        new (std::nothrow) std::shared_ptr<Group>(std::move(group_));
    return;
  }
  try {
    Backend::shutdown();
  } catch (const std::exception& error) {
    TORCH_WARN("myext: could not shut a group down: ", error.what());
  }
}

void Backend::prepare_for_exit() {
  std::unique_lock lock(registry().mutex);
  const std::list<Registry::Entry> entries = registry().entries;
  lock.unlock();
  std::vector<std::shared_ptr<Group>> groups;
  for (const Registry::Entry& entry : entries) {
    if (auto group = entry.process.forked() ? nullptr : entry.group.lock())
      groups.push_back(std::move(group));
  }
  for (const auto& group : groups) group->prepare_for_exit();
}

std::shared_ptr<Group> Backend::group() const {
  refuse_if_forked(process_);
  interpreter::admit_caller();
  const std::scoped_lock lock(mutex_);
  if (!group_ && last_failure_) std::rethrow_exception(as_backend_error(*last_failure_));
  TORCH_CHECK_WITH(DistBackendError, group_, "myext: the process group has been destroyed");
  return group_;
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
  const std::shared_ptr<Group> live = group();
  Lowering call(live->roster(), kind);
  Op op = call.message(call.only(tensors), peer).finish();
  const bool delegated = live->delegates(op, tag);
  ++calls_;
  if (!delegated) return joined(live->message(std::move(op), tag));
  std::unique_lock lock(mutex_);
  if (batch_) {
    batch_->nccl_messages.push_back(std::move(op));
    return nullptr;
  }
  lock.unlock();
  return live->delegate_messages({&op, 1}, false);
}

WorkPtr Backend::joined(WorkPtr work) {
  if (!work) return work;
  const std::scoped_lock lock(mutex_);
  if (batch_) batch_->works.push_back(work);
  return work;
}

// Only NCCL needs to see a batch of messages at once. Elsewhere batch_isend_irecv gets a Work for each, as on
// gloo.
bool Backend::supportsCoalescing() const { return group()->router().batches_messages(); }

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
  if (!batch->nccl_messages.empty())
    batch->works.push_back(group()->delegate_messages(batch->nccl_messages, true));
  if (batch->works.size() == 1) return batch->works.front();
  return c10::make_intrusive<JointWork>(std::move(batch->works));
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  const std::shared_ptr<Group> live = group();
  std::vector<int> global_ranks;
  for (int rank : ranks) {
    TORCH_CHECK_VALUE(live->roster().contains(rank), "myext: split: rank ", rank, " is outside ",
                      live->roster().title());
    global_ranks.push_back(live->roster().global_ranks()[rank]);
  }
  const auto place = std::ranges::find(ranks, getRank());
  if (place == ranks.end()) return nullptr;
  auto child = create_group_in_python(store, options->group_name, static_cast<int>(place - ranks.begin()),
                                      global_ranks, options->timeout);
  // torch connects other groups eagerly when a device is bound, but not these.
  if (live->router().route() != gpu::Route::kUndecided) {
    dynamic_cast<Backend&>(*child).group()->choose_gpu_route(live->router().device());
  }
  return child;
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  const std::shared_ptr<Group> live = group();
  if (live->router().route() == gpu::Route::kUndecided) live->choose_gpu_route(device);
  if (gpu::NcclRoute* route = live->router().nccl()) route->nccl().eagerConnectSingleDevice(device);
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
  const std::shared_ptr<Group> live = group();
  auto options = c10::make_intrusive<Options>();
  options->timeout = live->timeout();
  options->group_name = getGroupUid();
  options->global_ranks_in_group.assign(live->roster().global_ranks().begin(),
                                        live->roster().global_ranks().end());
  return options;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  TORCH_CHECK_VALUE(timeout > Duration::zero(), "myext: the timeout must be positive, got ", timeout.count(),
                    " ms");
  group()->set_timeout(timeout);
}

c10d::ErrorType Backend::getError() {
  refuse_if_forked(process_);
  const std::scoped_lock lock(mutex_);
  if (group_ && group_->health().failed()) last_failure_ = group_->health().first_failure();
  if (!last_failure_) return c10d::ErrorType::SUCCESS;
  if (last_failure_->cause() == Cause::kTimeout) return c10d::ErrorType::TIMEOUT;
  return last_failure_->cause() == Cause::kPeerGone ? c10d::ErrorType::REMOTE_ERROR
                                                    : c10d::ErrorType::COMM_ERROR;
}

std::shared_ptr<Group> Backend::release_group() {
  const std::scoped_lock lock(mutex_);
  if (group_ && group_->health().failed()) last_failure_ = group_->health().first_failure();
  return std::exchange(group_, nullptr);
}

void Backend::abort() {
  if (process_.forked()) return;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Group> live = group_;
  lock.unlock();
  if (live) live->abort("called abort");
  shutdown();
}

void Backend::shutdown() {
  if (process_.forked()) return;
  const interpreter::WithoutGil without_gil;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Group> live = group_;
  lock.unlock();
  if (live) live->drain();  // Callbacks of pending work may still call collectives.
  if (const std::shared_ptr<Group> last = release_group()) last->close();
}

}  // namespace myext
