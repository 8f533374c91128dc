; The CPU runtime: one team of threads runs all the kernels of a call.
;
; The caller's thread runs the host function, and publishes each launch by giving every seat a contiguous range of
; tiles. A thread takes tiles from the front of its own range, and then from the back of the others'. A launch is
; over when its tiles are done, not when every thread has arrived, so a thread without a core holds nobody up.
; A thread reads the job only while it holds tiles, which is when the job cannot change.
;
; `abi.py` describes the frame, and `team.py` fills in the team. Each group of fields has cache lines of its own.

%frame = type { ptr, ptr, ptr, ptr, ptr, i64, ptr, i64 }
; A counter that threads wait on, and how many of them sleep.
%signal = type { i32, i32, [120 x i8] }
; The range, as first | last << 32; the team; the seat's number. A C program keeps the thread after that.
%seat = type { i64, ptr, i64, [104 x i8] }
%team = type {
  { i64, ptr, ptr, i64, [96 x i8] },  ; threads, GOMP_parallel, omp_get_thread_num, the futex system call
  { ptr, ptr, ptr, i64, [96 x i8] },  ; the job: kernel, words, frame; whether helpers are dismissed
  %signal,                            ; counts launches
  %signal,                            ; counts the tiles that are not done
  [0 x %seat]
}

declare i64 @syscall(i64, ...)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i64 @llvm.umax.i64(i64, i64)

define internal i64 @now(i32 %clock) {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %seconds = load i64, ptr %time
  %part = getelementptr i64, ptr %time, i64 1
  %nanoseconds = load i64, ptr %part
  %whole = mul i64 %seconds, 1000000000
  %result = add i64 %whole, %nanoseconds
  ret i64 %result
}

define internal void @futex(ptr %team, ptr %word, i64 %operation, i32 %value) {
  %field = getelementptr %team, ptr %team, i32 0, i32 0, i32 3
  %number = load i64, ptr %field
  %wide = zext i32 %value to i64
  call i64 (i64, ...) @syscall(i64 %number, ptr %word, i64 %operation, i64 %wide, ptr null)
  ret void
}

; Return once a signal no longer has a value. Spin for some hundreds of microseconds, which outlasts most gaps
; between launches, but offer the core now and then, in case the awaited thread needs it. Then sleep.
define internal void @await(ptr %team, ptr %signal, i32 %old) {
entry:
  br label %look
look:
  %spins = phi i32 [ 0, %entry ], [ %more, %spin ], [ %more, %yield ], [ %spins, %sleep ]
  %value = load atomic i32, ptr %signal acquire, align 4
  %same = icmp eq i32 %value, %old
  br i1 %same, label %wait, label %done
wait:
  %patient = icmp ult i32 %spins, 8192
  br i1 %patient, label %spin, label %sleep
spin:
  call void @relax()
  %more = add i32 %spins, 1
  %phase = and i32 %more, 511
  %offer = icmp eq i32 %phase, 0
  br i1 %offer, label %yield, label %look
yield:
  call i32 @sched_yield()
  br label %look
sleep:
  %sleepers = getelementptr %signal, ptr %signal, i32 0, i32 1
  atomicrmw add ptr %sleepers, i32 1 seq_cst
  call void @futex(ptr %team, ptr %signal, i64 128, i32 %old)
  atomicrmw sub ptr %sleepers, i32 1 seq_cst
  br label %look
done:
  ret void
}

; Add to a signal, and wake whoever sleeps on it.
define internal void @post(ptr %team, ptr %signal, i32 %amount) {
  atomicrmw add ptr %signal, i32 %amount seq_cst
  %field = getelementptr %signal, ptr %signal, i32 0, i32 1
  %sleepers = load atomic i32, ptr %field seq_cst, align 4
  %nobody = icmp eq i32 %sleepers, 0
  br i1 %nobody, label %done, label %wake
wake:
  call void @futex(ptr %team, ptr %signal, i64 129, i32 2147483647)
  br label %done
done:
  ret void
}

; Empty the ranges, starting with the thread's own. It takes half of what is left of that at a time, so that
; kernels see long ranges and the end stays finely divided, and a quarter of another's.
define internal void @work(ptr %team, i64 %me) {
entry:
  %threads = load i64, ptr %team
  %job = getelementptr %team, ptr %team, i32 0, i32 1
  %pending = getelementptr %team, ptr %team, i32 0, i32 3
  br label %visit
visit:
  %distance = phi i64 [ 0, %entry ], [ %further, %empty ]
  %around = add i64 %me, %distance
  %owner = urem i64 %around, %threads
  %seat = getelementptr %team, ptr %team, i32 0, i32 4, i64 %owner
  %own = icmp eq i64 %distance, 0
  br label %look
look:
  %range = load atomic i64, ptr %seat monotonic, align 8
  %first = and i64 %range, 4294967295
  %last = lshr i64 %range, 32
  %left = sub i64 %last, %first
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %empty
claim:
  %shift = select i1 %own, i64 1, i64 2
  %share = lshr i64 %left, %shift
  %count = call i64 @llvm.umax.i64(i64 %share, i64 1)
  %count.high = shl i64 %count, 32
  %without.front = add i64 %range, %count
  %without.back = sub i64 %range, %count.high
  %rest = select i1 %own, i64 %without.front, i64 %without.back
  %swap = cmpxchg ptr %seat, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %back = sub i64 %last, %count
  %start = select i1 %own, i64 %first, i64 %back
  %stop = add i64 %start, %count
  %kernel = load ptr, ptr %job
  %words.field = getelementptr ptr, ptr %job, i64 1
  %words = load ptr, ptr %words.field
  %frame.field = getelementptr ptr, ptr %job, i64 2
  %frame = load ptr, ptr %frame.field
  call void @run_tiles(ptr %frame, ptr %kernel, ptr %words, i64 %start, i64 %stop, i64 %me)
  %narrow = trunc i64 %count to i32
  %fewer = sub i32 0, %narrow
  call void @post(ptr %team, ptr %pending, i32 %fewer)
  br label %look
empty:
  %further = add i64 %distance, 1
  %again = icmp ult i64 %further, %threads
  br i1 %again, label %visit, label %done
done:
  ret void
}

define internal void @run_tiles(ptr %frame, ptr %kernel, ptr %words, i64 %first, i64 %last, i64 %me) {
  %base.field = getelementptr %frame, ptr %frame, i32 0, i32 4
  %base = load ptr, ptr %base.field
  %stride.field = getelementptr %frame, ptr %frame, i32 0, i32 5
  %stride = load i64, ptr %stride.field
  %offset = mul i64 %stride, %me
  %scratch = getelementptr i8, ptr %base, i64 %offset
  call void %kernel(ptr %words, i64 %first, i64 %last, ptr %scratch)
  ret void
}

define internal void @share(ptr %team, ptr %frame, ptr %kernel, ptr %words, i64 %tiles) {
entry:
  %threads = load i64, ptr %team
  %job = getelementptr %team, ptr %team, i32 0, i32 1
  store ptr %kernel, ptr %job
  %words.field = getelementptr ptr, ptr %job, i64 1
  store ptr %words, ptr %words.field
  %frame.field = getelementptr ptr, ptr %job, i64 2
  store ptr %frame, ptr %frame.field
  %pending = getelementptr %team, ptr %team, i32 0, i32 3
  %count = trunc i64 %tiles to i32
  store atomic i32 %count, ptr %pending monotonic, align 4
  br label %deal
deal:
  %owner = phi i64 [ 0, %entry ], [ %next, %deal ]
  %first = phi i64 [ 0, %entry ], [ %last, %deal ]
  %next = add i64 %owner, 1
  %scaled = mul i64 %tiles, %next
  %last = udiv i64 %scaled, %threads
  %high = shl i64 %last, 32
  %range = or i64 %high, %first
  %seat = getelementptr %team, ptr %team, i32 0, i32 4, i64 %owner
  store atomic i64 %range, ptr %seat release, align 8
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %deal, label %start
start:
  %launches = getelementptr %team, ptr %team, i32 0, i32 2
  call void @post(ptr %team, ptr %launches, i32 1)
  call void @work(ptr %team, i64 0)
  br label %look
look:
  %left = load atomic i32, ptr %pending acquire, align 4
  %finished = icmp eq i32 %left, 0
  br i1 %finished, label %done, label %wait
wait:
  call void @await(ptr %team, ptr %pending, i32 %left)
  br label %look
done:
  ret void
}

define internal void @dispatch(ptr %frame, ptr %kernel, ptr %words, i64 %tiles) {
  %team.field = getelementptr %frame, ptr %frame, i32 0, i32 1
  %team = load ptr, ptr %team.field
  %has.team = icmp ne ptr %team, null
  ; From two tiles to as many as a range can count.
  %above.two = sub i64 %tiles, 2
  %divisible = icmp ult i64 %above.two, 2147483645
  %parallel = and i1 %has.team, %divisible
  br i1 %parallel, label %together, label %alone
together:
  call void @share(ptr %team, ptr %frame, ptr %kernel, ptr %words, i64 %tiles)
  ret void
alone:
  call void @run_tiles(ptr %frame, ptr %kernel, ptr %words, i64 0, i64 %tiles, i64 0)
  ret void
}

define void @stepwell_launch_v1(ptr %frame, ptr %kernel, ptr %words, i64 %tiles, i64 %number) {
  %status.field = getelementptr %frame, ptr %frame, i32 0, i32 7
  %status = load i64, ptr %status.field
  %healthy = icmp eq i64 %status, 0
  %any = icmp sgt i64 %tiles, 0
  %go = and i1 %healthy, %any
  br i1 %go, label %launch, label %done
launch:
  %times.field = getelementptr %frame, ptr %frame, i32 0, i32 6
  %times = load ptr, ptr %times.field
  %untimed = icmp eq ptr %times, null
  br i1 %untimed, label %plain, label %timed
plain:
  call void @dispatch(ptr %frame, ptr %kernel, ptr %words, i64 %tiles)
  br label %done
timed:
  %before = call i64 @now(i32 1)
  call void @dispatch(ptr %frame, ptr %kernel, ptr %words, i64 %tiles)
  %after = call i64 @now(i32 1)
  %spent = sub i64 %after, %before
  %slot = getelementptr i64, ptr %times, i64 %number
  atomicrmw add ptr %slot, i64 %spent monotonic
  br label %done
done:
  ret void
}

define void @stepwell_check_v1(ptr %frame, i8 %flag, i64 %number) {
  %status.field = getelementptr %frame, ptr %frame, i32 0, i32 7
  %status = load i64, ptr %status.field
  %healthy = icmp eq i64 %status, 0
  %holds = trunc i8 %flag to i1
  %this = select i1 %holds, i64 0, i64 %number
  %first = select i1 %healthy, i64 %this, i64 %status
  store i64 %first, ptr %status.field
  ret void
}

define void @stepwell_measure_v1(ptr %frame, ptr %values, i64 %first, i64 %count, i64 %number) {
  %status.field = getelementptr %frame, ptr %frame, i32 0, i32 7
  %status = load i64, ptr %status.field
  %healthy = icmp eq i64 %status, 0
  br i1 %healthy, label %stop, label %skip
stop:
  %symbols = getelementptr i64, ptr %frame, i64 %first
  %bytes = mul i64 %count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %symbols, ptr %values, i64 %bytes, i1 false)
  store i64 %number, ptr %status.field
  ret void
skip:
  %resumes = icmp eq i64 %status, %number
  %next = select i1 %resumes, i64 0, i64 %status
  store i64 %next, ptr %status.field
  ret void
}

define i1 @stepwell_test_v1(ptr %frame, i8 %flag) {
  %status.field = getelementptr %frame, ptr %frame, i32 0, i32 7
  %status = load i64, ptr %status.field
  %healthy = icmp eq i64 %status, 0
  %holds = trunc i8 %flag to i1
  %both = and i1 %healthy, %holds
  ret i1 %both
}

define void @stepwell_copy_v1(ptr %frame, i64 %bytes, ptr %source, ptr %destination) {
  %healthy = call i1 @stepwell_test_v1(ptr %frame, i8 1)
  br i1 %healthy, label %copy, label %done
copy:
  call void @llvm.memcpy.p0.p0.i64(ptr %destination, ptr %source, i64 %bytes, i1 false)
  br label %done
done:
  ret void
}

; What every thread but the caller's does, until it is dismissed.
define ptr @stepwell_help(ptr %seat) {
entry:
  %team.field = getelementptr %seat, ptr %seat, i32 0, i32 1
  %team = load ptr, ptr %team.field
  %me.field = getelementptr %seat, ptr %seat, i32 0, i32 2
  %me = load i64, ptr %me.field
  %launches = getelementptr %team, ptr %team, i32 0, i32 2
  %dismissed.field = getelementptr %team, ptr %team, i32 0, i32 1, i32 3
  br label %look
look:
  %seen = load atomic i32, ptr %launches acquire, align 4
  %dismissed = load atomic i64, ptr %dismissed.field acquire, align 8
  %stay = icmp eq i64 %dismissed, 0
  br i1 %stay, label %help, label %done
help:
  call void @work(ptr %team, i64 %me)
  call void @await(ptr %team, ptr %launches, i32 %seen)
  br label %look
done:
  ret ptr null
}

define void @stepwell_dismiss(ptr %team) {
  %dismissed = getelementptr %team, ptr %team, i32 0, i32 1, i32 3
  store atomic i64 1, ptr %dismissed release, align 8
  %launches = getelementptr %team, ptr %team, i32 0, i32 2
  call void @post(ptr %team, ptr %launches, i32 1)
  ret void
}

; What each thread of an OpenMP region does.
define internal void @region(ptr %frame) {
  %team.field = getelementptr %frame, ptr %frame, i32 0, i32 1
  %team = load ptr, ptr %team.field
  %ask.field = getelementptr %team, ptr %team, i32 0, i32 0, i32 2
  %ask = load ptr, ptr %ask.field
  %me = call i32 %ask()
  %leads = icmp eq i32 %me, 0
  br i1 %leads, label %lead, label %help
lead:
  %entry = load ptr, ptr %frame
  call void %entry(ptr %frame)
  call void @stepwell_dismiss(ptr %team)
  ret void
help:
  %seat = getelementptr %team, ptr %team, i32 0, i32 4, i32 %me
  call ptr @stepwell_help(ptr %seat)
  ret void
}

; One call: on OpenMP's threads if the team names them, and otherwise with helpers that are already waiting.
define void @stepwell_run(ptr %frame) {
  %team.field = getelementptr %frame, ptr %frame, i32 0, i32 1
  %team = load ptr, ptr %team.field
  %alone = icmp eq ptr %team, null
  br i1 %alone, label %direct, label %together
together:
  %fork.field = getelementptr %team, ptr %team, i32 0, i32 0, i32 1
  %fork = load ptr, ptr %fork.field
  %own = icmp eq ptr %fork, null
  br i1 %own, label %direct, label %openmp
openmp:
  %dismissed = getelementptr %team, ptr %team, i32 0, i32 1, i32 3
  store i64 0, ptr %dismissed
  %threads = load i64, ptr %team
  %count = trunc i64 %threads to i32
  call void %fork(ptr @region, ptr %frame, i32 %count, i32 0)
  ret void
direct:
  %entry = load ptr, ptr %frame
  call void %entry(ptr %frame)
  ret void
}
