; A thread pool that never waits for a thread to arrive. It is linked into every CPU build; thread_pool.py runs it.
;
; A launch offers each thread a task, always the one of the same number, so that its data stays in that core's cache. The
; caller runs its own, and then every task that its worker has not claimed. So a worker that the system has set aside
; delays a launch only if it is in the middle of a task. A thread with nothing to do spins briefly and then sleeps, which
; frees its core for that worker, or for other programs. Before a worker spins, it reads ahead in the weights.
;
; This is LLVM IR, so that building it needs no C compiler. Threads sleep on Python's locks, which every system has.

; TVM's TVMParallelGroupEnv: a barrier, which no kernel uses, and the number of tasks.
%Group = type { ptr, i32 }
; A cache line for each thread, the caller's first: whether it sleeps, its lock, whether a task is on offer, how many
; times it spins before it sleeps, and the address and size of what it reads ahead.
%Seat = type { i64, ptr, i32, i64, i64, i64, [2 x i64] }

@__TVMBackendParallelLaunch = external global ptr
; TVM keeps imported functions only by inlining them. The one whose address is taken is wrapped by kernels/threads.py.
declare i32 @infopt_launch_by_pointer(ptr, ptr, i32)
declare void @llvm.trap()
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

@group = internal global %Group zeroinitializer, align 64
@seats = internal global ptr null
@acquire_lock = internal global ptr null
@release_lock = internal global ptr null

; The current launch. A thread reads the first two only while it holds one of its tasks.
@task = internal global ptr null, align 64
@closure = internal global ptr null
@finished = internal global i32 0, align 64  ; Counts up from 1 - threads, and so is positive when all are done.

; Returns once `counter` is positive.
define void @infopt_await(ptr %seat, ptr %counter) {
entry:
  %spins_field = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %spins = load atomic i64, ptr %spins_field monotonic, align 8
  br label %check
check:
  %left = phi i64 [ %spins, %entry ], [ %fewer, %spin ], [ %spins, %sleep ]
  %count = load atomic i32, ptr %counter acquire, align 4
  %is_ready = icmp sgt i32 %count, 0
  br i1 %is_ready, label %done, label %spin
spin:
  call void asm sideeffect "PAUSE_INSTRUCTION", ""()
  %fewer = sub i64 %left, 1
  %goes_on = icmp sgt i64 %fewer, 0
  br i1 %goes_on, label %check, label %announce
announce:
  ; Whoever raises the counter looks at the seat afterwards, so one of the two sees the other's write.
  store atomic i64 1, ptr %seat seq_cst, align 8
  %last_count = load atomic i32, ptr %counter seq_cst, align 4
  %was_just_raised = icmp sgt i32 %last_count, 0
  br i1 %was_just_raised, label %withdraw, label %sleep
withdraw:
  ; If a waker has cleared the flag, it releases the lock, and that has to be taken again.
  %flag = atomicrmw xchg ptr %seat, i64 0 seq_cst
  %is_being_woken = icmp eq i64 %flag, 0
  br i1 %is_being_woken, label %sleep, label %done
sleep:
  %acquire = load ptr, ptr @acquire_lock
  %lock_field = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %lock = load ptr, ptr %lock_field
  call i32 %acquire(ptr %lock, i32 1)
  br label %check
done:
  ret void
}

define void @infopt_wake(ptr %seat) {
entry:
  %glance = load atomic i64, ptr %seat seq_cst, align 8
  %is_awake = icmp eq i64 %glance, 0
  br i1 %is_awake, label %done, label %clear
clear:
  %flag = atomicrmw xchg ptr %seat, i64 0 seq_cst
  %woke_by_itself = icmp eq i64 %flag, 0
  br i1 %woke_by_itself, label %done, label %wake
wake:
  %release = load ptr, ptr @release_lock
  %lock_field = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %lock = load ptr, ptr %lock_field
  call void %release(ptr %lock)
  br label %done
done:
  ret void
}

define i32 @infopt_threads() {
  %field = getelementptr %Group, ptr @group, i64 0, i32 1
  %threads = load i32, ptr %field
  ret i32 %threads
}

define ptr @infopt_seat(i32 %number) {
  %seats = load ptr, ptr @seats
  %seat = getelementptr %Seat, ptr %seats, i32 %number
  ret ptr %seat
}

define ptr @infopt_offer_at(ptr %seat) {
  %offer = getelementptr %Seat, ptr %seat, i64 0, i32 2
  ret ptr %offer
}

; Offers each worker its task, and wakes those that sleep.
define void @infopt_offer(ptr %task, ptr %closure) {
entry:
  store ptr %task, ptr @task
  store ptr %closure, ptr @closure
  %threads = call i32 @infopt_threads()
  br label %next
next:
  %number = phi i32 [ 1, %entry ], [ %following, %worker ]
  %is_worker = icmp slt i32 %number, %threads
  br i1 %is_worker, label %worker, label %done
worker:
  %seat = call ptr @infopt_seat(i32 %number)
  %offer = call ptr @infopt_offer_at(ptr %seat)
  store atomic i32 1, ptr %offer seq_cst, align 4
  call void @infopt_wake(ptr %seat)
  %following = add i32 %number, 1
  br label %next
done:
  ret void
}

; Of a worker and the caller, only one gets the task.
define i1 @infopt_claim_task(i32 %number) {
entry:
  %seat = call ptr @infopt_seat(i32 %number)
  %offer = call ptr @infopt_offer_at(ptr %seat)
  %glance = load atomic i32, ptr %offer monotonic, align 4
  %is_gone = icmp eq i32 %glance, 0
  br i1 %is_gone, label %gone, label %claim
claim:
  %flag = atomicrmw xchg ptr %offer, i32 0 acquire
  %is_ours = icmp ne i32 %flag, 0
  ret i1 %is_ours
gone:
  ret i1 false
}

define void @infopt_run_task(i32 %number) {
entry:
  %task = load ptr, ptr @task
  %closure = load ptr, ptr @closure
  %status = call i32 %task(i32 %number, ptr @group, ptr %closure)
  %has_failed = icmp ne i32 %status, 0
  br i1 %has_failed, label %fail, label %count
fail:
  ; Kernels check their arguments before they launch, so no task fails. One that did would leave wrong numbers behind.
  call void @llvm.trap()
  unreachable
count:
  %before = atomicrmw add ptr @finished, i32 1 seq_cst
  %was_last = icmp eq i32 %before, 0
  br i1 %was_last, label %wake_caller, label %done
wake_caller:
  %caller = call ptr @infopt_seat(i32 0)
  call void @infopt_wake(ptr %caller)
  br label %done
done:
  ret void
}

; Takes the place of TVMBackendParallelLaunch.
define i32 @infopt_launch(ptr %task, ptr %closure) {
entry:
  %threads = call i32 @infopt_threads()
  %none_finished = sub i32 1, %threads
  store atomic i32 %none_finished, ptr @finished monotonic, align 4
  call void @infopt_offer(ptr %task, ptr %closure)
  br label %run
run:
  %number = phi i32 [ 0, %entry ], [ %following, %try ]
  call void @infopt_run_task(i32 %number)
  br label %next
next:
  %last = phi i32 [ %number, %run ], [ %following, %try ]
  %following = add i32 %last, 1
  %is_worker = icmp slt i32 %following, %threads
  br i1 %is_worker, label %try, label %wait
try:
  %is_ours = call i1 @infopt_claim_task(i32 %following)
  br i1 %is_ours, label %run, label %next
wait:
  %caller = call ptr @infopt_seat(i32 0)
  call void @infopt_await(ptr %caller, ptr @finished)
  ret i32 0
}

; Tells a worker what to read ahead. It may see one call's address with another's size, but a prefetch does no harm.
define i32 @infopt_set_ahead(i64 %worker, i64 %address, i64 %size) {
  %number = trunc i64 %worker to i32
  %seat = call ptr @infopt_seat(i32 %number)
  %address_field = getelementptr %Seat, ptr %seat, i64 0, i32 4
  %size_field = getelementptr %Seat, ptr %seat, i64 0, i32 5
  store atomic i64 %address, ptr %address_field monotonic, align 8
  store atomic i64 %size, ptr %size_field monotonic, align 8
  ret i32 0
}

; Fetches that into the L2 cache, until there is a task.
define void @infopt_read_ahead(ptr %seat) {
entry:
  %address_field = getelementptr %Seat, ptr %seat, i64 0, i32 4
  %size_field = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %address = load atomic i64, ptr %address_field monotonic, align 8
  %size = load atomic i64, ptr %size_field monotonic, align 8
  %start = inttoptr i64 %address to ptr
  %offer = call ptr @infopt_offer_at(ptr %seat)
  br label %check
check:
  %offset = phi i64 [ 0, %entry ], [ %following, %fetch ]
  %offered = load atomic i32, ptr %offer monotonic, align 4
  %is_idle = icmp eq i32 %offered, 0
  %has_more = icmp slt i64 %offset, %size
  %goes_on = and i1 %is_idle, %has_more
  br i1 %goes_on, label %fetch, label %done
fetch:
  %line = getelementptr i8, ptr %start, i64 %offset
  call void @llvm.prefetch.p0(ptr %line, i32 0, i32 2, i32 1)
  %following = add i64 %offset, 64
  br label %check
done:
  ret void
}

; The rest are called from Python.

define i32 @infopt_pool_open(i64 %threads, i64 %seats, i64 %acquire_lock, i64 %release_lock) {
  %field = getelementptr %Group, ptr @group, i64 0, i32 1
  %count = trunc i64 %threads to i32
  store i32 %count, ptr %field
  store i64 %seats, ptr @seats
  store i64 %acquire_lock, ptr @acquire_lock
  store i64 %release_lock, ptr @release_lock
  store ptr @infopt_launch_by_pointer, ptr @__TVMBackendParallelLaunch
  ret i32 0
}

; A worker's whole life, which a null task ends.
define i32 @infopt_pool_work(i64 %given) {
entry:
  %number = trunc i64 %given to i32
  %seat = call ptr @infopt_seat(i32 %number)
  %offer = call ptr @infopt_offer_at(ptr %seat)
  br label %wait
wait:
  call void @infopt_await(ptr %seat, ptr %offer)
  %is_ours = call i1 @infopt_claim_task(i32 %number)
  br i1 %is_ours, label %read, label %wait
read:
  %task = load ptr, ptr @task
  %is_closing = icmp eq ptr %task, null
  br i1 %is_closing, label %done, label %run
run:
  call void @infopt_run_task(i32 %number)
  call void @infopt_read_ahead(ptr %seat)
  br label %wait
done:
  ret i32 0
}

define i32 @infopt_pool_close() {
  call void @infopt_offer(ptr null, ptr null)
  ret i32 0
}
