use insta::assert_snapshot;

use super::*;

const MESHES: &str = r#"
    sdy.mesh @empty = <[]>
    sdy.mesh @mesh = <["x"=2, "unit"=1, "y"=4]>
    sdy.mesh @flat = <["all"=8]>
    sdy.mesh @reversed = <["all"=8], device_ids=[7, 6, 5, 4, 3, 2, 1, 0]>
    sdy.mesh @third = <[], device_ids=[3]>"#;

/// The port of an argument with `attributes`.
#[track_caller]
fn port(attributes: &str) -> Port {
    module(&format!("func.func @main(%x: tensor<8x8xf32> {{{attributes}}}) {{ return }} {MESHES}")).main().arguments[0]
}

#[track_caller]
fn sharding(text: &str) -> Sharding {
    port(&format!("sdy.sharding = #sdy.sharding<{text}>")).sharding.unwrap()
}

const CHANNEL: &str = "channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>";

fn with_collective(mesh: &str, op: &str, attributes: &str) -> String {
    format!(
        r#"sdy.mesh @mesh = <{mesh}>
        func.func @main(%x: tensor<f32>) {{
          %0 = "stablehlo.{op}"(%x) <{{{attributes}}}> : (tensor<f32>) -> tensor<f32>
          return
        }}"#
    )
}

/// The collective that `op` on one `tensor<f32>` reads as.
#[track_caller]
fn collective(mesh: &str, op: &str, attributes: &str) -> Collective {
    let text = with_collective(mesh, op, attributes);
    let Op::Collective(collective) = nodes(&read(&text).unwrap())[0].op else { panic!("{op} is a collective") };
    *collective
}

fn axes(stride: usize, size: usize) -> Axes {
    Axis { stride, size }.into()
}

#[test]
fn all_meshes_give_digits_of_the_main_one() {
    assert_eq!(sharding(r#"@mesh, [{"x", "unit", "y"}, {}]"#), sharding(r#"@flat, [{"all"}, {}]"#));
    assert_eq!(sharding(r#"@mesh, [{"y"}, {"x"}]"#), sharding(r#"@flat, [{"all":(2)4}, {"all":(1)2}]"#));
    assert_eq!(sharding(r#"mesh<["a"=4, "b"=2]>, [{"b"}, {}]"#).layout.dims()[0], axes(1, 2));
    assert_eq!(sharding("@empty, [{}, {}]"), Layout::replicated(2).closed());
    assert_eq!(*sharding(r#"@reversed, [{"all"}, {}]"#).layout.order(), [7, 6, 5, 4, 3, 2, 1, 0]);
    assert_eq!(port("sdy.sharding = #sdy.sharding<@third, []>").placement.devices, DeviceSet::only([3]));
}

#[test]
fn shardings_keep_their_constraints() {
    let read = sharding(r#"@mesh, [{}, {"y":(1)2, ?}p2], replicated={"x"}, unreduced=max{"y":(2)2}"#);
    let layout = Layout::new([Axes::NONE, axes(2, 2)]).with_unreduced(axes(1, 2), BinaryOp::Maximum);
    assert_eq!(*read, ShardingData { layout, open: 0b10, priorities: [0, 2].into(), replicated: axes(4, 2) });
}

#[test]
fn ports_hold_donation_and_memory() {
    let host = port(r#"jax.buffer_donor = true, mhlo.memory_kind = "pinned_host", jax.arg_info = "w[\22a\22]""#);
    assert_eq!((host.donation, host.placement.memory), (Donation::Donated, MemorySpace::Host));
    assert_eq!((host.name, host.attributes), (Some("w[\"a\"]".into()), Attributes::EMPTY));
}

#[test]
fn a_partition_count_makes_a_mesh() {
    let text = "module attributes {mhlo.num_partitions = 4 : i32} { func.func @f() { return } }";
    assert_eq!(module(text).mesh.devices(), 4);
}

#[test]
fn device_ids_become_positions() {
    let groups = &format!("replica_groups = dense<[[3, 1], [2, 0]]> : tensor<2x2xi64>, {CHANNEL}");
    let mesh = r#"["x"=2, "y"=2], device_ids=[3, 2, 1, 0]"#;
    assert_eq!(collective(mesh, "collective_broadcast", groups).groups, Groups::Axes(axes(2, 2)));
    let named = r#"replica_groups = #stablehlo.replica_group_mesh_axes<mesh = @mesh,
        axes = [#stablehlo.axis_ref<name = "x", sub_axis_info = (2)2>]>"#;
    assert_eq!(collective(r#"["x"=4]"#, "collective_broadcast", named).groups, Groups::Axes(axes(1, 2)));
}

#[test]
fn permutes_keep_only_the_axes_that_matter() {
    let permute = |pairs| {
        collective(r#"["x"=2, "y"=3]"#, "collective_permute", &format!("source_target_pairs = {pairs}, {CHANNEL}"))
    };
    let expected =
        |pairs: &[_], axes| Collective { kind: CollectiveKind::Permute(pairs.into()), groups: Groups::Axes(axes) };
    assert_eq!(
        permute("dense<[[0, 1], [1, 2], [3, 4], [4, 5]]> : tensor<4x2xi64>"),
        expected(&[(0, 1), (1, 2)], axes(1, 3))
    );
    assert_eq!(permute("dense<[[0, 3], [1, 4], [2, 5]]> : tensor<3x2xi64>"), expected(&[(0, 1)], axes(3, 2)));
    assert_eq!(permute("dense<[[0, 1], [4, 5]]> : tensor<2x2xi64>"), expected(&[(0, 1), (4, 5)], axes(1, 6)));
}

#[test]
fn shardy_ops_and_rules() {
    assert_snapshot!(reprint(
        r#"sdy.mesh @mesh = <["x"=2]>
        func.func @main(%a: tensor<8xf32>) -> (tensor<8xf32> {jax.result_info = "out"}) {
          %0 = stablehlo.custom_call @kernel(%a) {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"x", ?}]>]>,
            sdy.sharding_rule = #sdy.op_sharding_rule<([ij])->([ij]) {i=4, j=2} need_replication={j}
                blocked_propagation={i}, custom>} : (tensor<8xf32>) -> tensor<8xf32>
          %1 = sdy.all_gather [{"x"}] %0 out_sharding=<@mesh, [{}]> : tensor<8xf32>
          %2 = sdy.propagation_barrier %1 allowed_direction=BACKWARD : tensor<8xf32>
          sdy.sharding_group %2 group_id=3 : tensor<8xf32>
          %3 = sdy.manual_computation(%2) in_shardings=[<@mesh, [{"x"}]>] out_shardings=[<@mesh, [{"x"}]>]
              manual_axes={"x"} (%a: tensor<4xf32>) {
            sdy.return %a : tensor<4xf32>
          } : (tensor<8xf32>) -> tensor<8xf32>
          %4 = stablehlo.add %3, %a : tensor<8xf32>
          return %4 : tensor<8xf32>
        }"#
    ), @r#"
    module attributes {mhlo.num_partitions = 2 : i32, mhlo.num_replicas = 1 : i32} {
      sdy.mesh @mesh = <["x"=2]>
      func.func public @main(%arg0: tensor<8xf32>) -> (tensor<8xf32> {jax.result_info = "out"}) {
        %0 = stablehlo.custom_call @kernel(%arg0) {sdy.sharding_rule = #sdy.op_sharding_rule<([ij])->([ij]) {i=4, j=2} need_replication={j} blocked_propagation={i}, custom>, sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"x", ?}]>]>} : (tensor<8xf32>) -> tensor<8xf32>
        %1 = sdy.sharding_constraint %0 <@mesh, [{}]> : tensor<8xf32>
        %2 = sdy.propagation_barrier %1 allowed_direction=BACKWARD : tensor<8xf32>
        sdy.sharding_group %2 group_id=3 : tensor<8xf32>
        %3 = sdy.manual_computation(%2) in_shardings=[<@mesh, [{"x"}]>] out_shardings=[<@mesh, [{"x"}]>] manual_axes={"x"} (%4: tensor<4xf32>) {
          sdy.return %4 : tensor<4xf32>
        } : (tensor<8xf32>) -> tensor<8xf32>
        %5 = stablehlo.add %3, %arg0 : tensor<8xf32>
        return %5 : tensor<8xf32>
      }
    }
    "#);
}

#[test]
fn locations_become_call_stacks() {
    let module = module(
        r#"#inner = loc("layer.py":7:3 to :20)
        func.func @main(%x: tensor<f32> loc("params['w']")) {
          %0 = stablehlo.abs %x : tensor<f32> loc(#op)
          %1 = stablehlo.abs %x : tensor<f32> loc(fused["Abs:", callsite("dense/Abs" at "tf.py":4:0)])
          return loc(unknown)
        }
        #stack = loc(callsite("apply"(#inner) at callsite("model.py":30:1 at "train.py":90:2 to 91:5)))
        #op = loc("jit(step)/abs"(#stack))"#,
    );
    let describe = |node: &Node| {
        let frames = std::iter::successors(node.origin.source, |frame| frame.caller).map(|frame| frame.to_string());
        format!("{} at {}", node.origin.source.unwrap().name.unwrap(), frames.collect::<Vec<_>>().join(", "))
    };
    let described: Vec<_> = nodes(&module).into_iter().map(describe).collect();
    assert_eq!(described, ["jit(step)/abs at layer.py:7, model.py:30, train.py:90", "dense/Abs at tf.py:4"]);
    assert_eq!(module.main().arguments[0].name, Some("params['w']".into()));
}

#[test]
fn without_a_channel_the_one_replica_exchanges_nothing() {
    let groups = |op, attributes: &str| collective(r#"["x"=4], device_ids=[1, 3, 2, 0]"#, op, attributes).groups;
    let (no_groups, alone) = ("replica_groups = dense<> : tensor<0x0xi64>", Groups::Axes(Axes::NONE));
    assert_eq!(groups("collective_broadcast", no_groups), alone);
    assert_eq!(groups("collective_permute", "source_target_pairs = dense<0> : tensor<1x2xi64>"), alone);
    assert_eq!(groups("collective_broadcast", &format!("{no_groups}, {CHANNEL}")), Groups::Axes(axes(1, 4)));
}

#[test]
fn devices_do_not_stand_in_for_replicas() {
    let groups = "replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>";
    for (op, attributes) in [
        ("collective_broadcast", groups),
        ("all_gather", &format!("{groups}, all_gather_dim = 0, {CHANNEL}")),
        ("collective_permute", "source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>"),
    ] {
        let error = read(&with_collective(r#"["x"=2]"#, op, attributes)).unwrap_err().to_string();
        assert!(error.contains("there is no replica 1 among 1"), "{op}: {error}");
    }
}
