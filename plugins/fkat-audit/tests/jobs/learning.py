"""Small but real trainings that learn badly, and healthy ones like them. They are described as in `faulty.py`."""

import torch
from parts import main
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset


def shapes(count=640, classes=4):
    """Inputs between 0 and 1, which are a class's own pattern and some noise."""
    labels = torch.randint(classes, (count,))
    return 0.5 * torch.rand(classes, 16)[labels] + 0.5 * torch.rand(count, 16), labels


def waves(count=640):
    x = 4 * torch.rand(count, 1) - 2
    return x, torch.cos(2 * x)


def mlp(*end, inputs=16, outputs=4, activation=nn.ReLU):
    return nn.Sequential(
        nn.Linear(inputs, 32), activation(), nn.Linear(32, 32), activation(), nn.Linear(32, outputs), *end
    )


def adam(model, lr=0.01):
    return torch.optim.Adam(model.parameters(), lr)


def loader_of(x, y):
    return DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True)


def fit(model, data, loss=F.cross_entropy, optimizer=None, epochs=8, each_batch=None, each_epoch=None):
    """An epoch has 20 steps."""
    optimizer = optimizer or adam(model)
    loader = data if isinstance(data, DataLoader) else loader_of(*data)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
            if each_batch:
                each_batch()
        if each_epoch:
            each_epoch()


def evaluate(model, x):
    model.eval()
    with torch.no_grad():
        model(x)


@torch.no_grad()
def validate(model, loader):
    model.eval()
    for x, y in loader:
        F.cross_entropy(model(x), y)
    model.train()


# What the loss function is given


def softmax_module_before_cross_entropy():
    """loss_misuse: Cross-entropy is given probabilities"""
    model = mlp(nn.Softmax(dim=1))  # culprit
    fit(model, shapes(), nn.CrossEntropyLoss(label_smoothing=0.1), epochs=1)


def softmax_function_before_cross_entropy():
    """loss_misuse: Cross-entropy is given probabilities"""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x):
            x = self.body(x)
            return F.softmax(x, dim=-1)  # culprit

    fit(Net(), shapes(), epochs=1)


def sigmoid_before_bce_with_logits():
    """loss_misuse: goes through a sigmoid, and then through a sigmoid again"""

    def loss(output, y):
        chances = output.squeeze(1).sigmoid()  # culprit
        return F.binary_cross_entropy_with_logits(chances, y.float())

    fit(mlp(outputs=1), shapes(classes=2), loss, epochs=1)


def logits_given_to_nll():
    """loss_misuse: a layer's raw output where it expects log-probabilities"""
    criterion = nn.NLLLoss()
    fit(mlp(), shapes(), lambda output, y: criterion(output, y), epochs=1)  # culprit


def probabilities_given_to_kl_div():
    """loss_misuse: The KL divergence is given the output of a softmax"""

    def loss(output, y):
        student = output.softmax(1)  # culprit
        return F.kl_div(student, F.one_hot(y, 4).float(), reduction="batchmean")

    fit(mlp(), shapes(), loss, epochs=1)


def log_softmax_over_the_batch():
    """loss_misuse: runs over axis 0 of [32, 4]"""
    fit(mlp(nn.LogSoftmax(dim=0)), shapes(), F.nll_loss, epochs=1)  # culprit


def softmax_over_one_output():
    """loss_misuse: which has one element"""
    model = mlp(nn.Softmax(dim=1), outputs=1)  # culprit
    fit(model, shapes(classes=2), lambda output, y: F.binary_cross_entropy(output, y[:, None].float()))


def target_broadcasts():
    """loss_misuse: broadcasts an output of [32, 1] and its target to [32, 32]"""

    def loss(output, y):
        return F.mse_loss(output, y.flatten())  # culprit

    fit(mlp(inputs=1, outputs=1), waves(), loss, epochs=1)


def target_broadcasts_in_a_loss_by_hand():
    """loss_misuse: each output is compared with every target"""

    def loss(output, y):
        return ((output.flatten() - y) ** 2).mean()  # culprit

    fit(mlp(inputs=1, outputs=1), waves(), loss, epochs=1)


def one_logit_given_to_cross_entropy():
    """loss_misuse: one output for each of 32 samples"""
    fit(mlp(outputs=1), shapes(classes=2), lambda output, y: F.cross_entropy(output[:, 0], y.float()))  # culprit


def labels_of_minus_one():
    """loss_misuse: The targets run from -1 to 1"""

    def loss(output, y):
        return F.binary_cross_entropy_with_logits(output[:, 0], 2.0 * y - 1)  # culprit

    fit(mlp(outputs=1), shapes(classes=2), loss, epochs=1)


def targets_out_of_a_sigmoids_reach():
    """loss_misuse: the sigmoid at the model's end cannot reach them"""
    fit(mlp(nn.Sigmoid(), inputs=1, outputs=1), waves(), F.mse_loss)  # culprit


def relu_on_the_logits():
    """loss_misuse: The logits go through a relu"""
    fit(mlp(nn.ReLU(), outputs=10), shapes(classes=10), epochs=12)  # culprit


def losses_that_only_look_wrong():
    x, y = shapes()
    fit(mlp(nn.LogSoftmax(dim=1)), (x, y), epochs=1)
    fit(mlp(nn.Softmax(dim=1)), (x, y), lambda output, y: F.nll_loss(output.log(), y), epochs=1)
    fit(mlp(), (x, y), lambda output, y: F.nll_loss(output.t().log_softmax(0).t(), y), epochs=1)


def pairs_of_samples_are_ranked():
    def loss(output, y):
        return F.relu(1 - (output - output.t()) * (y - y.t()).sign()).mean()

    fit(mlp(inputs=1, outputs=1), waves(), loss)


def tanh_on_the_output_does_no_harm():
    fit(mlp(nn.Tanh(), inputs=1, outputs=1), waves(), F.mse_loss)


# The curve and its causes


def rate_kills_the_relus():
    """not_learning: Nearly all gradients are zero"""
    model = mlp()
    fit(model, shapes(), optimizer=torch.optim.Adam(model.parameters(), 1.0))  # culprit


def rate_is_far_too_low():
    """not_learning: The updates are too small"""
    model = mlp()
    fit(model, shapes(), optimizer=torch.optim.SGD(model.parameters(), 1e-5))  # culprit


def weight_decay_is_far_too_high():
    """not_learning: A weight decay of 0.9 has shrunk the weights"""
    model = mlp()
    fit(model, shapes(), optimizer=torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.9))  # culprit


def no_nonlinearity():
    """not_learning: 3 layers have no nonlinearity"""
    model = mlp(inputs=1, outputs=1, activation=nn.Identity)
    fit(lambda x: model(x), waves(), F.mse_loss, adam(model))  # culprit


def weights_begin_at_zero():
    """not_learning: began with all its weights the same"""
    model = mlp()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    fit(lambda x: model(x), shapes(), optimizer=adam(model))  # culprit


def deep_sigmoids():
    """not_learning: The gradients vanish"""
    model = nn.Sequential(*(mlp(nn.Sigmoid(), outputs=16, activation=nn.Sigmoid) for _ in range(2)), nn.Linear(16, 4))
    fit(lambda x: model(x), shapes(), optimizer=torch.optim.SGD(model.parameters(), 0.1))  # culprit


def lstm_runs_across_the_batch():
    """not_learning: takes the second axis of [32, 16, 1] for the batch"""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(1, 8)
            self.out = nn.Linear(8, 4)

        def forward(self, x):
            states, _ = self.lstm(x[..., None])  # culprit
            return self.out(states[:, -1])

    fit(Net(), shapes())


def last_layer_is_made_in_the_forward_pass():
    """not_learning: A layer is made anew in each forward pass"""
    body = mlp(outputs=8)
    fit(lambda x: nn.Linear(8, 4)(body(x)), shapes(), optimizer=adam(body))  # culprit


def attention_weighs_the_samples():
    """not_learning: runs over axis 0 of [32, 16], which is the batch"""
    model = nn.Sequential(nn.Linear(16, 16), nn.Softmax(dim=0), nn.Linear(16, 4))
    fit(lambda x: model(x), shapes(), optimizer=adam(model, 0.003))  # culprit


def rounding_passes_no_gradient():
    """not_learning: every gradient is zero in"""
    model = nn.ModuleList([mlp(), nn.Linear(4, 4)])
    fit(lambda x: model[1](model[0](x).round()), shapes(), optimizer=adam(model))  # culprit


def labels_belong_to_other_inputs():
    """not_learning: Nothing in the model or its updates explains that"""
    model = mlp()
    x, y = shapes()
    fit(model, (x, y.flip(0)), lambda output, y: F.cross_entropy(output, y), adam(model, 0.001))  # culprit
    evaluate(model, x)


def random_encoder_starves_a_linear_head():
    """untrained_parameters: 6 parameters get gradients and are in no optimizer"""
    model = nn.Sequential(mlp(outputs=2), nn.Linear(2, 4))
    fit(model, shapes(), optimizer=torch.optim.Adam(model[1].parameters(), 0.01))  # culprit


def benchmark_on_random_labels():
    model = mlp(activation=nn.Identity)
    fit(model, (torch.randn(640, 16), torch.randint(4, (640,))), optimizer=torch.optim.SGD(model.parameters(), 1e-5))


def smoke_test_on_random_labels_that_validates():
    model = mlp()
    x = torch.rand(640, 16)
    fit(model, (x, torch.randint(4, (640,))), optimizer=adam(model, 0.001))
    evaluate(model, x)


def long_smoke_test_whose_weights_wither():
    model = mlp(outputs=1)
    x = torch.randn(6400, 16)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.03)
    fit(model, (x, torch.randn(6400, 1)), F.mse_loss, optimizer, epochs=3)
    evaluate(model, x)


def loss_reaches_the_noise_after_large_first_steps():
    model = nn.Linear(16, 1)
    x = 2 * torch.randn(640, 16)
    fit(model, (x, 30 + x[:, :1] + 1.5 * torch.randn(640, 1)), F.mse_loss, adam(model, 0.3), epochs=20)
    evaluate(model, x)


def too_short_to_have_learnt():
    model = mlp()
    fit(model, shapes(), optimizer=adam(model, 1e-6), epochs=3)


def fine_tune_that_starts_low():
    model = mlp()
    data = shapes()
    fit(model, data)
    fit(model, data, optimizer=adam(model, 1e-7))
    evaluate(model, data[0])


def still_in_its_warm_up():
    model = mlp()
    optimizer = adam(model)
    warm_up = lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 1e6)
    fit(model, shapes(), optimizer=optimizer, each_batch=warm_up.step)


def gan_in_balance():
    generator = mlp(nn.Sigmoid(), outputs=16)
    critic = mlp(nn.Dropout(0.1), outputs=1)
    for_generator = adam(generator, 1e-6)
    for_critic = adam(critic, 1e-6)
    labels = torch.cat([torch.ones(32, 1), torch.zeros(32, 1)])
    for real, _ in loader_of(*shapes(32 * 160)):
        fake = generator(torch.randn(32, 16))
        for_critic.zero_grad()
        F.binary_cross_entropy_with_logits(critic(torch.cat([real, fake.detach()])), labels).backward()
        for_critic.step()
        for_generator.zero_grad()
        F.binary_cross_entropy_with_logits(critic(fake), labels[:32]).backward()
        for_generator.step()
    with torch.no_grad():
        critic(generator(torch.randn(32, 16)))


def q_learning_with_dropout():
    model = nn.Sequential(mlp(outputs=16), nn.Dropout(0.1), nn.Linear(16, 4))
    optimizer = adam(model, 1e-6)
    for states, actions in loader_of(*shapes(32 * 160)):
        with torch.no_grad():
            targets = torch.randn(32) + 0.9 * model(states.flip(0)).amax(1)
        optimizer.zero_grad()
        F.smooth_l1_loss(model(states).gather(1, actions[:, None])[:, 0], targets).backward()
        optimizer.step()


# Inputs and targets


def inputs_are_not_scaled():
    """suspect_input: The inputs are not scaled"""
    x, y = shapes()
    loader = DataLoader(TensorDataset(1000 + 255 * x, y), batch_size=32, shuffle=True)  # culprit
    fit(mlp(activation=nn.Tanh), loader)


def inputs_are_scaled_twice():
    """suspect_input: as if they were scaled twice"""
    x, y = shapes()
    fit(mlp(), DataLoader(TensorDataset(x / 255, y), batch_size=32, shuffle=True))  # culprit


def targets_are_not_scaled():
    """suspect_input: The targets are not scaled"""
    x, y = waves()
    fit(mlp(inputs=1, outputs=1), (x, 3e5 + 1e5 * y), lambda output, y: F.mse_loss(output, y))  # culprit


def every_input_is_the_first():
    """suspect_input: Every sample has the same input"""
    model = mlp()
    x, y = shapes()
    fit(model, DataLoader(TensorDataset(x[:1].repeat(640, 1), y), batch_size=32))  # culprit
    evaluate(model, x)


def data_is_sorted_by_class():
    """suspect_input: Each batch holds a single class"""
    x, y = shapes()
    order = y.argsort()
    fit(mlp(), DataLoader(TensorDataset(x[order], y[order]), batch_size=16))  # culprit


def evaluation_is_not_scaled():
    """suspect_input: is evaluated on inputs with a mean of"""
    model = mlp()
    x, y = shapes()
    fit(model, (x, y))
    model.eval()
    with torch.no_grad():
        model(255 * x)  # culprit


def large_inputs_are_learnt_from():
    model = mlp()
    x, y = shapes()
    fit(model, (100 * x, y), optimizer=adam(model, 0.003))
    evaluate(model, 100 * x)


# Evaluation


def evaluated_in_train_mode():
    """wrong_mode: evaluated in train mode: 1 dropout layer drops at random and 1 batch norm"""
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(), mlp())
    x, y = shapes()
    fit(model, (x, y), epochs=1)
    with torch.no_grad():
        model(x)  # culprit


def validated_on_a_loader_in_train_mode():
    """wrong_mode: After step 20, the model is evaluated in train mode"""
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), mlp())

    def validate():
        with torch.set_grad_enabled(False):
            for x, _ in loader_of(*shapes(96)):
                model(x)  # culprit

    fit(model, shapes(), epochs=3, each_epoch=validate)


def reloaded_copy_is_tested_in_train_mode():
    """wrong_mode: a reloaded copy of the model is evaluated in train mode: 1 dropout layer"""
    model, copy = (nn.Sequential(nn.Linear(16, 16), nn.Dropout(), mlp()) for _ in range(2))
    x, y = shapes()
    fit(model, (x, y), epochs=2, each_epoch=lambda: validate(model, loader_of(x, y)))
    copy.load_state_dict(model.state_dict())
    with torch.no_grad():
        copy(x)  # culprit


def reloaded_copy_is_tested_in_eval_mode():
    model, copy = (nn.Sequential(nn.Linear(16, 16), nn.Dropout(), mlp()) for _ in range(2))
    x, y = shapes()
    fit(model, (x, y), epochs=3, each_epoch=lambda: (copy.load_state_dict(model.state_dict()), evaluate(copy, x)))


def teacher_in_train_mode_is_reloaded_now_and_then():
    model, teacher = (nn.Sequential(nn.Linear(16, 16), nn.Dropout(), mlp()) for _ in range(2))
    optimizer = adam(model)
    for step in range(40):
        if step % 10 == 9:
            teacher.load_state_dict(model.state_dict())
            validate(model, loader_of(*shapes(96)))
        x, _ = shapes(32)
        with torch.no_grad():
            labels = teacher(x).argmax(1)
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()


def functional_dropout_ignores_eval():
    """wrong_mode: a dropout still drops at random"""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.Linear(16, 32)
            self.out = nn.Linear(32, 4)

        def forward(self, x):
            return self.out(F.dropout(self.hidden(x).relu(), 0.2))  # culprit

    model = Net()
    fit(model, shapes(), epochs=1)
    evaluate(model, shapes()[0])


def dropout_is_sampled_on_purpose():
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), mlp())
    x, y = shapes()
    fit(model, (x, y), epochs=1)
    with torch.no_grad():
        torch.stack([model(x) for _ in range(5)])


def labels_come_from_the_model_in_each_step():
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), mlp())
    optimizer = adam(model)
    for _ in range(30):
        x, _ = shapes(32)
        with torch.no_grad():
            labels = model(x).argmax(1)
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


def conditions_on_its_own_output_now_and_then():
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), mlp())
    steps = iter(range(20))

    def forward(x):
        if next(steps) % 5 == 4:
            with torch.no_grad():
                x = x + model(x).repeat(1, 4)
        return model(x)

    fit(forward, shapes(), optimizer=adam(model), epochs=1)


def batch_norm_is_recalibrated():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), mlp())
    fit(model, shapes(), epochs=1)
    torch.optim.swa_utils.update_bn(loader_of(*shapes()), model)


# Schedules


def one_cycle_counts_samples():
    """schedule_mismatch: OneCycleLR is made for 5,120 steps, and the run has 160"""
    model = mlp()
    optimizer = adam(model)
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.01, steps_per_epoch=640, epochs=8)  # culprit
    fit(model, shapes(), optimizer=optimizer, each_batch=schedule.step)


def one_cycle_is_stepped_each_epoch():
    """schedule_mismatch: is made for 160 steps, and is stepped"""
    model = mlp()
    optimizer = adam(model)
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=160)  # culprit
    fit(model, shapes(), optimizer=optimizer, each_epoch=schedule.step)


def decay_by_epoch_is_stepped_each_batch():
    """schedule_mismatch: StepLR has taken the learning rate from 0.01 to"""
    model = mlp()
    optimizer = adam(model)
    schedule = lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.1)  # culprit
    fit(model, shapes(), optimizer=optimizer, each_batch=schedule.step)


def cosine_by_epoch_is_stepped_each_batch():
    """schedule_mismatch: keeps falling to its minimum and rising again"""
    model = mlp()
    optimizer = adam(model)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, T_max=8)  # culprit
    fit(model, shapes(), optimizer=optimizer, each_batch=schedule.step)


def scheduler_is_never_stepped():
    """schedule_mismatch: StepLR is never stepped"""
    model = mlp()
    optimizer = adam(model)
    schedule = lr_scheduler.StepLR(optimizer, step_size=2)  # culprit
    fit(model, shapes(), optimizer=optimizer, each_epoch=schedule.get_last_lr)


def one_cycle_that_fits():
    model = mlp()
    optimizer = adam(model)
    fit(model, shapes(), optimizer=optimizer, each_batch=lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=160).step)


def cosine_is_cut_short_by_early_stopping():
    model = mlp()
    optimizer = adam(model)
    fit(model, shapes(), optimizer=optimizer, each_epoch=lr_scheduler.CosineAnnealingLR(optimizer, T_max=100).step)


def warm_up_and_then_cosine():
    model = mlp()
    optimizer = adam(model)
    parts = [lr_scheduler.LinearLR(optimizer, 0.01, total_iters=20), lr_scheduler.CosineAnnealingLR(optimizer, 140)]
    fit(model, shapes(), optimizer=optimizer, each_batch=lr_scheduler.SequentialLR(optimizer, parts, [20]).step)


def every_label_is_zero():
    """suspect_input: Every label is 0"""
    model = mlp()
    x, y = shapes()
    loader = DataLoader(TensorDataset(x, y[:, None].argmax(1)), batch_size=32, shuffle=True)  # culprit
    fit(model, loader)
    evaluate(model, x)


def contrastive_loss_has_its_positive_first():
    model = mlp(outputs=8)
    optimizer = adam(model)
    x, _ = shapes()
    for _ in range(8):
        for batch, _ in loader_of(x, x):
            queries = F.normalize(model(batch))
            keys = F.normalize(model(batch + 0.01 * torch.randn_like(batch))).detach()
            positives = (queries * keys).sum(1, keepdim=True)
            logits = torch.cat([positives, queries @ keys.T], dim=1) / 0.1
            optimizer.zero_grad()
            F.cross_entropy(logits, torch.zeros(32, dtype=torch.long)).backward()
            optimizer.step()
    evaluate(model, x)


def loss_is_raised_to_unlearn():
    model = mlp()
    x, y = shapes()
    fit(model, (x, y), lambda output, y: -1.0 * F.cross_entropy(output, y), adam(model, lr=0.001))
    evaluate(model, x)


def noisy_shapes():
    """No model can bring the loss on these labels near 0."""
    x = torch.rand(1280, 16).square()
    return x, torch.distributions.Categorical(logits=5 * x[:, :4]).sample()


def foreground_is_too_rare_for_a_sample():
    x = torch.rand(80, 1024, 3).square()
    y = torch.zeros(80, 1024, dtype=torch.long)
    y[:, 0] = 1
    x[:, 0] += 3
    model = mlp(inputs=3, outputs=2)
    loader = DataLoader(TensorDataset(x, y), batch_size=4, shuffle=True)
    fit(model, loader, lambda output, y: F.cross_entropy(output.view(-1, 2), y.view(-1)))
    evaluate(model, x)


def ranking_has_its_positive_first():
    x = torch.rand(640, 5, 16).square()
    x[:, 0] += 0.5
    model = mlp(outputs=1)
    fit(model, (x, torch.zeros(640, dtype=torch.long)), lambda output, y: F.cross_entropy(output.view(-1, 5), y))
    evaluate(model, x)


def first_tower_has_an_unused_head():
    model = nn.ModuleList([mlp(outputs=8), nn.Linear(8, 4), mlp(outputs=8)])

    def similarities(x):
        first = model[0](x)
        model[1](first)
        return first @ model[2](x.flip(1)).T

    fit(similarities, shapes(), lambda output, _: F.cross_entropy(output, torch.arange(32)), adam(model))


def some_experts_are_never_chosen():
    model = nn.ModuleList([nn.Linear(16, 16), *(mlp() for _ in range(3))])

    def mixture(x):
        hidden = model[0](x)
        output = model[1](hidden)
        nobody = torch.arange(0)
        for expert in model[2:]:
            output = output.index_add(0, nobody, expert(hidden[nobody]))
        return output

    fit(mixture, noisy_shapes(), optimizer=adam(model))


def linear_layers_side_by_side():
    model = nn.ModuleList([nn.Linear(16, 4), nn.Linear(16, 4)])
    fit(lambda x: model[0](x) + model[1](x.cumsum(1) / 16), noisy_shapes(), optimizer=adam(model, lr=0.05))


def batch_norm_is_recalibrated_by_hand():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), mlp())
    x, y = shapes()
    fit(model, (x, y), epochs=1)
    with torch.no_grad():
        for number, batch in enumerate(x.split(32), 1):
            model[1].momentum = 1 / number
            model(batch)


if __name__ == "__main__":
    main(globals())
